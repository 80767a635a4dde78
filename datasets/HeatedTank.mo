model HeatedTank "A pump fills a tank that drains through an orifice, and a heater warms it"
  input Real pump(start = 0.6) "Command, from 0 to 1";
  input Real heater(unit = "kW", start = 20);
  input Real efficiency(start = 1) "Of the pump";
  input Real leak(start = 0) "As a share of the orifice's area";
  parameter Real feed(unit = "K") = 290 "The temperature of the inflow";
  output Real inflow(unit = "l/s", start = 1.2, fixed = true);
  output Real level(unit = "m", start = 1, fixed = true);
  output Real temperature(unit = "K", start = 294, fixed = true);
protected
  constant Real area = 25 "Litres for each metre of level";
  Real power(unit = "kW", start = 20, fixed = true);
equation
  3 * der(inflow) = 2 * efficiency * pump - inflow;
  area * der(level) = inflow - 1.2 * (1 + leak) * sqrt(max(level, 0));
  5 * der(power) = heater - power;
  area * (level + 0.1) * der(temperature) = inflow * (feed - temperature) + power / 4.18;
end HeatedTank;
