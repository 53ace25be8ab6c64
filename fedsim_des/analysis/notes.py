"""What a reader should know beside the verdict."""

from collections.abc import Sequence

import numpy as np

from fedsim_des.analysis.comparison import Comparison
from fedsim_des.analysis.folder import FAILED, Folder
from fedsim_des.analysis.idle import OUTCOMES, idle_runs, likely_cause
from fedsim_des.analysis.treatment import unequal_treatment
from fedsim_des.analysis.wording import plain


def run_notes(comparison: Comparison) -> list[str]:
    """The runs that failed or never trained, and why."""
    folder, notes = comparison.folder, []
    jobs = idle_runs(folder)
    errors = folder.table("client_errors") if "client_errors" in folder.tables else None
    for name, positions in comparison.runs.items():
        runs = folder.runs.iloc[positions]
        for status, same in runs[runs["status"].isin(FAILED)].groupby("status"):
            # Of a traceback, the last line names the error.
            reason = str(same["reason"].fillna("").iloc[0]).strip().rpartition("\n")[2]
            verb = "crashed" if status == "error" else status
            notes.append(plain(f"{name} {verb} on {_seeds(same['seed'].tolist())}: {reason}"))
        if errors is not None and len(own := errors[np.isin(folder.runs_of(errors), positions)]):
            count, first = f"{len(own):,} job{'s' * (len(own) > 1)}", own["error"].iloc[0]
            notes.append(plain(f"The clients of {name} answered {count} with an error, first {first}"))
        if len(idle := runs[jobs["idle"].iloc[positions] & (runs["status"] != "stalled")]):
            lack = "used no reply" if idle["rounds"].any() else "ended no round"
            cause = likely_cause(jobs.loc[idle.index, OUTCOMES].sum(), folder.points[comparison.point]["methods"][name])
            notes.append(plain(f"{name} {lack} on {_seeds(idle['seed'].tolist())}. {cause}"))
    return notes


def study_notes(folder: Folder) -> list[str]:
    """Whether the study is whole, the warnings that it recorded, and where its methods were not treated alike."""
    notes = [folder.unfinished, *folder.manifest.get("notes", [])]
    notes += [note for point in folder.points for note in unequal_treatment(point["methods"])]
    return [plain(note) for note in dict.fromkeys(notes) if note]


def _seeds(seeds: Sequence[int]) -> str:
    more = f" and {len(seeds) - 5} more" if len(seeds) > 5 else ""
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds[:5]))}{more}"
