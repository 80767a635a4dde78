"""Campaigns on disk: recipes, and output that survives an interruption."""

import hashlib
import json
import tomllib
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lumen_id._arguments import instance
from lumen_id._errors import LumenError
from lumen_id._files import PathLike, atomic
from lumen_id._progress import log, with_progress
from lumen_id._workers import Workers, as_workers
from lumen_id.control import Fault, FaultRange
from lumen_id.datasets import save_runs
from lumen_id.datasets.internal import UNFINISHED, PlainRun, plain_run
from lumen_id.engine._campaigns._campaign import MAX_SAMPLES_IN_MEMORY, Campaign, share_out
from lumen_id.engine._plant._parameters import CALIBRATION

SAMPLES_PER_PART = 150_000
_RECIPE = ".campaign.json"


def write_campaign(path: PathLike, campaign: Campaign, *, workers: Workers | int | None = None) -> None:
    """Simulate a campaign straight to disk. `read` opens the result.

    A path that ends in ``.nc`` becomes one file, which appears only when it is complete. Any other path
    becomes a folder of parts, of any total size. If that is interrupted, the same call goes on from the
    last whole part.
    """
    instance("The second argument", campaign, Campaign)
    target, workers = Path(path), as_workers(workers)
    if target.suffix.lower() == ".nc":
        if campaign.runs * campaign.samples_per_run > MAX_SAMPLES_IN_MEMORY:
            raise LumenError(
                f"A campaign of more than {MAX_SAMPLES_IN_MEMORY:,} samples is written in parts, so that it "
                f"can resume. Give a folder, such as {target.with_suffix('')}, in place of {target}."
            )
        _write_part(campaign, workers, (target, range(campaign.runs)))
        return
    _claim(target, campaign)
    size = max(1, SAMPLES_PER_PART // campaign.samples_per_run)
    parts = {
        target.resolve() / f"part-{number:05d}.nc": range(start, min(start + size, campaign.runs))
        for number, start in enumerate(range(0, campaign.runs, size))
    }
    missing = [(part, indices) for part, indices in parts.items() if not part.exists()]
    write = partial(_write_part, campaign, workers)
    # Local workers write whole parts. A cluster may not see this disk, so it sends its runs back.
    written = map(write, missing) if workers.scheduler else workers.map(write, missing)
    for done, _ in enumerate(with_progress("Writing", written, len(missing)), len(parts) - len(missing) + 1):
        log.info("Wrote part %d of %d.", done, len(parts))
    (target / UNFINISHED).unlink()


def _write_part(campaign: Campaign, workers: Workers, part: tuple[Path, range]) -> None:
    save_runs(share_out(campaign, partial(_plain_runs, campaign), part[1], workers), part[0])


def _plain_runs(campaign: Campaign, indices: range) -> list[PlainRun]:
    return list(map(plain_run, campaign.make(indices)))


def _claim(folder: Path, campaign: Campaign) -> None:
    """Mark a folder as this campaign's and as unfinished, unless it holds something else."""
    engine = hashlib.sha256(json.dumps(CALIBRATION).encode()).hexdigest()[:16]
    options = asdict(campaign)
    if campaign.plant == Campaign.plant:  # format 1 names only another plant
        del options["plant"]
    recipe = json.dumps({"format": 1, "engine": engine, **options}, default=str, indent=1).encode()
    marker = folder / _RECIPE
    if folder.suffix and not folder.is_dir():
        raise LumenError(f"Cannot store runs as {folder}. Give a name that ends in .nc, or a folder.")
    used = folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*")))
    if used and not (marker.is_file() and marker.read_bytes() == recipe):
        raise LumenError(
            f"{folder} holds something other than this campaign. Choose a new folder or, to resume, "
            "repeat the options with which it was started."
        )
    for torn in folder.glob(".*.part.nc") if used else ():
        torn.unlink(missing_ok=True)
    for name, content in (_RECIPE, recipe), (UNFINISHED, b"Repeat the command that started this campaign.\n"):
        with atomic(folder / name) as scratch:
            scratch.write_bytes(content)


def read_recipe(path: PathLike, changes: dict[str, Any]) -> Campaign:
    """The campaign in a TOML file whose keys are the fields of `Campaign`, with some of them changed."""
    try:
        with Path(path).open("rb") as file:
            fields = tomllib.load(file)
        for key in fields.keys() & {"faults", "ageing"}:
            fields[key] = [(FaultRange if "names" in entry else Fault)(**entry) for entry in fields[key]]
        return Campaign(**fields | changes)
    except (OSError, TypeError, ValueError, AttributeError) as error:
        raise LumenError(f"Cannot use the recipe {path}: {error} (docs/cases.md lists its keys.)") from error
