// Draws the panels that _packing.py describes. Only those in view are drawn, so a zoom costs the same on any page.
(() => {
  "use strict";
  const { groups, arrays } = JSON.parse(document.getElementById("plot-data").textContent);
  const ZOOM = 2, WHEEL_ZOOM = 1.25, PAN = 0.4, JUMP_MARGIN = 0.5, LEAST_MARGIN = 0.02;
  const axes = new Map();

  const decoded = (index, Type) => new Type(Uint8Array.from(atob(arrays[index]), (c) => c.charCodeAt(0)).buffer);
  const number = (value, digits = 5) => (value == null ? "–" : String(+value.toPrecision(digits)));
  const decades = (_, splits) => splits.map((value) => (Number.isInteger(+Math.log10(value).toFixed(9)) ? value : null));
  const ticks = (_, splits) => splits.map((value) => (value == null ? "" : number(value, 8)));

  // A stored line at the points of x, by linear interpolation. uPlot takes null for a gap.
  function lineAt(x, [xIndex, yIndex]) {
    const own = decoded(xIndex, Float64Array), y = decoded(yIndex, Float32Array);
    let k = 0;
    return Array.from(x, (at) => {
      while (k < own.length - 1 && own[k + 1] <= at) k++;
      const share = (at - own[k]) / (own[k + 1] - own[k]);
      const value = at === own[k] ? y[k] : share > 0 ? y[k] + share * (y[k + 1] - y[k]) : NaN;
      return Number.isFinite(value) ? value : null;
    });
  }

  // The stretch that all the panels of one axis show.
  class Axis {
    constructor({ range, log }) {
      Object.assign(this, { whole: [...range], view: null, log, panels: [] });
    }
    get shown() {
      const [low, high] = this.view ?? this.whole;
      return low < high ? [low, high] : [low - 0.5, low + 0.5];
    }
    show(view) {
      const [low, high] = this.whole, width = view ? view[1] - view[0] : Infinity;
      if (width <= (high - low) * 1e-9) return;
      const start = view && Math.min(Math.max(view[0], low), high - width);
      this.view = width < high - low ? [start, start + width] : null;
      this.panels.forEach((panel) => panel.draw());
    }
    // Pan by a share of the view, and zoom about another. Both work on the axis as it is drawn.
    move(pan, zoom = 1, about = 0.5, from = this.shown) {
      const [low, high] = this.log ? from.map(Math.log) : from, width = (high - low) / zoom;
      const start = low + (about + pan) * (high - low) - about * width;
      this.show(this.log ? [start, start + width].map(Math.exp) : [start, start + width]);
    }
  }

  class Panel {
    constructor(element, spec, group, axis) {
      Object.assign(this, { element, spec, group, axis, inView: false, plot: null });
      element.style.height = `calc(${spec.height}px + 1.6rem)`;
      element.panel = this;
    }
    draw(always = false) {
      const width = this.element.clientWidth, [min, max] = this.axis.shown;
      if (!(this.inView || always) || !width) return;
      this.plot ??= this.create(width);
      if (this.plot.width !== width) this.plot.setSize({ width, height: this.spec.height });
      this.plot.setScale("x", { min, max });
    }
    create(width) {
      const { spec, group, axis } = this;
      const x = decoded(spec.traces[0].line[0], Float64Array);
      const data = [x], series = [{ label: group.label, value: (_, v) => number(v, 7) }], bands = [];
      for (const { label, colour, low, high } of spec.bands) {
        const top = data.push(lineAt(x, high), lineAt(x, low)) - 2;
        const edge = { stroke: `${colour}55`, width: 0.5, points: { show: false } };
        const value = (_, v, __, i) => (v == null ? "–" : `${number(data[top + 1][i], 4)} to ${number(v, 4)}`);
        series.push({ ...edge, label, value }, { ...edge, class: "edge" });
        bands.push({ series: [top, top + 1], fill: `${colour}33` });
      }
      for (const { label, colour, style, line } of spec.traces) {
        const dots = style.endsWith("dots");
        data.push(lineAt(x, line).map((v) => (spec.log && v <= 0 ? null : v)));
        series.push({
          label, stroke: colour, width: 1.2, value: (_, v) => number(v),
          dash: style === "dashed" ? [6, 4] : [],
          points: { size: dots ? (x.length > 200 ? 2 : 5) : 3, width: 0, fill: colour, ...(dots && { show: true }) },
          ...(style === "dots" && { paths: () => null }),
        });
      }
      const style = { values: ticks, stroke: "#55616e", grid: { stroke: "#e9edf1", width: 1 }, ticks: { size: 3 } };
      const plot = new uPlot({
        width, height: spec.height, series, bands, padding: [6, 14, 0, 0],
        scales: {
          x: { time: false, distr: group.log ? 3 : 1, range: (_, min, max) => [min, max] },
          y: spec.log ? { distr: 3 } : { range: (_, min, max) => padded(min, max, spec.bounds) },
        },
        axes: [{ ...style, size: 26 }, { ...style, size: 64, space: 22, ...(spec.log && { filter: decades, grid: { ...style.grid, filter: decades } }) }],
        cursor: {
          y: false, drag: { setScale: false, dist: 3 }, bind: { dblclick: () => () => axis.show(null) },
          sync: { key: group.axis, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        },
        hooks: { drawAxes: [(u) => drawSpans(u, spec.spans)] },
      }, data, this.element);
      listen(plot, axis);
      return plot;
    }
  }

  function padded(min, max, bounds) {
    if (min == null) return [0, 1];
    if (bounds && min < bounds[1] && max > bounds[0]) [min, max] = [Math.max(min, bounds[0]), Math.min(max, bounds[1])];
    const margin = 0.06 * (max - min) || 0.05 * Math.abs(max) || 1;
    return [min - margin, max + 2.5 * margin]; // with room for the labels of spans
  }

  function drawSpans(plot, spans) {
    const { ctx, bbox: { left, top, width, height } } = plot, ratio = devicePixelRatio;
    ctx.save();
    ctx.beginPath();
    ctx.rect(left, top, width, height);
    ctx.clip();
    Object.assign(ctx, { font: `${11 * ratio}px system-ui`, textAlign: "left", textBaseline: "top", lineWidth: ratio });
    for (const { start, end, label, colour, bar } of spans) {
      const [from, to] = [start, end].map((value) => plot.valToPos(value, "x", true)), seen = Math.max(from, left);
      if (start === end) {
        ctx.strokeStyle = colour;
        ctx.setLineDash([5 * ratio, 4 * ratio]);
        ctx.beginPath();
        ctx.moveTo(from, top);
        ctx.lineTo(from, top + height);
        ctx.stroke();
      } else if (colour) {
        ctx.fillStyle = bar ? colour : `${colour}18`;
        ctx.fillRect(from, top + height, Math.max(to - from, 2 * ratio), bar ? -4 * ratio : -height);
      }
      ctx.fillStyle = "#55616e";
      if (start === end) ctx.fillText(label, from + 3 * ratio, top + 16 * ratio);
      else if (to - seen > ctx.measureText(label).width + 4 * ratio) ctx.fillText(label, seen + 3 * ratio, top + 2 * ratio);
    }
    ctx.restore();
  }

  function listen(plot, axis) {
    const { over } = plot;
    plot.hooks.setSelect = [() => {
      const { left, width } = plot.select;
      plot.setSelect({ left: 0, width: 0 }, false);
      if (width > 0) axis.show([left, left + width].map((position) => plot.posToVal(position, "x")));
    }];
    over.addEventListener("wheel", (event) => {
      const sideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (!(event.ctrlKey || event.metaKey || sideways)) return;
      event.preventDefault();
      if (sideways) axis.move((event.deltaX || event.deltaY) / over.clientWidth);
      else axis.move(0, WHEEL_ZOOM ** -Math.sign(event.deltaY), event.offsetX / over.clientWidth);
    }, { passive: false });
    plot.root.addEventListener("mousedown", (down) => {
      if (!down.shiftKey && down.button !== 1) return;
      down.preventDefault();
      down.stopPropagation();
      const from = axis.shown;
      const pan = (event) => axis.move((down.clientX - event.clientX) / over.clientWidth, 1, 0.5, from);
      addEventListener("mousemove", pan);
      addEventListener("mouseup", () => removeEventListener("mousemove", pan), { once: true });
    }, true);
  }

  const watcher = new IntersectionObserver((changes) => {
    for (const { target, isIntersecting } of changes) {
      target.panel.inView = isIntersecting;
      target.panel.draw();
    }
  }, { rootMargin: "200px" });

  document.querySelectorAll(".plots").forEach((figure, index) => {
    const group = groups[index], elements = [...figure.querySelectorAll(".panel")];
    if (!axes.has(group.axis)) axes.set(group.axis, new Axis(group));
    const axis = axes.get(group.axis);
    axis.whole = [Math.min(axis.whole[0], group.range[0]), Math.max(axis.whole[1], group.range[1])];
    elements.forEach((element, k) => {
      axis.panels.push(new Panel(element, group.panels[k], group, axis));
      watcher.observe(element);
    });
    const actions = {
      in: () => axis.move(0, ZOOM), out: () => axis.move(0, 1 / ZOOM),
      left: () => axis.move(-PAN), right: () => axis.move(PAN), whole: () => axis.show(null),
    };
    figure.querySelectorAll(".tools button").forEach((button) => (button.onclick = actions[button.value]));
    figure.querySelector(".tools input")?.addEventListener("input", ({ target }) => {
      for (const element of elements) {
        element.hidden = !element.dataset.name.toLowerCase().includes(target.value.toLowerCase());
      }
    });
  });

  for (const button of document.querySelectorAll(".jumps button")) {
    button.onclick = () => {
      const axis = axes.get(button.dataset.axis), start = +button.dataset.start, end = +button.dataset.end;
      if (!axis) return;
      const margin = Math.max(JUMP_MARGIN * (end - start), LEAST_MARGIN * (axis.whole[1] - axis.whole[0]));
      const { element } = axis.panels.find((p) => p.element.dataset.name === button.dataset.panel) ?? axis.panels[0];
      axis.show([Math.max(start - margin, axis.whole[0]), Math.min(end + margin, axis.whole[1])]);
      document.querySelector(".panel.chosen")?.classList.remove("chosen");
      element.classList.add("chosen");
      element.hidden = false;
      element.closest("details")?.setAttribute("open", "");
      element.scrollIntoView({ block: "nearest" });
    };
  }

  const drawAll = (always) => axes.forEach((axis) => axis.panels.forEach((panel) => panel.draw(always)));
  addEventListener("resize", () => drawAll(false));
  addEventListener("beforeprint", () => drawAll(true));
})();
