"""The annotated sequences of the tracking benchmarks, and their metrics."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from reidmix.data.synthetic import SITES
from reidmix.data.synthetic_video import generate_uniform_crowd, write_video
from reidmix.files import write_text_atomically
from reidmix.media.box_files import format_boxes
from reidmix.media.box_table import BoxRows
from reidmix.media.boxes import compute_iou, xywh_to_xyxy

MOT_NAMES = "mot17-02", "mot17-09-full", "tud-stadtmitte", "mot17-05", "mot17-10", "mot17-13"
NAMES = (*MOT_NAMES, "visdrone-13", "visdrone-79", *(f"terrace-c{camera}" for camera in range(4)), "uniform-0")
DISTRACTOR_CLASSES = (2, 7, 8, 12)  # MOT17's: a box on one of these is neither right nor wrong


class AnnotatedVideo(NamedTuple):
    name: str
    video_path: Path
    truth_path: Path


def find_sequence(data: Path, name: str, cache: Path) -> AnnotatedVideo:
    """`data` holds NAME/video.* with NAME/gt.txt, and terrace/{videos,gt}. uniform-SEED is drawn into `cache`."""
    kind, _, suffix = name.partition("-")
    if kind == "terrace":
        return AnnotatedVideo(name, data / f"terrace/videos/{suffix}.mp4", data / f"terrace/gt/{suffix}.txt")
    if kind != "uniform":
        return AnnotatedVideo(name, next((data / name).glob("video.*")), data / name / "gt.txt")
    sequence = AnnotatedVideo(name, cache / f"{name}.mp4", cache / f"{name}.txt")
    if not sequence.truth_path.exists():
        with sequence.video_path.open("wb") as file:
            rows = write_video(file, SITES[0], generate_uniform_crowd(16, 30, int(suffix)), 30)
        write_text_atomically(sequence.truth_path, format_boxes(rows).replace(",-1,-1,-1", ",1,1"))
    return sequence


def run_trackeval(rows: BoxRows, sequence: AnnotatedVideo, frame_count: int) -> tuple[float, float]:
    """Return IDF1 and HOTA, by TrackEval's MOT17 rules."""
    from trackeval import Evaluator, datasets, metrics

    with TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        write_text_atomically(Path(directory, "truth/video/gt/gt.txt"), sequence.truth_path.read_text())
        write_text_atomically(Path(directory, "trackers/candidate/data/video.txt"), format_boxes(rows))
        paths = {"GT_FOLDER": f"{directory}/truth", "TRACKERS_FOLDER": f"{directory}/trackers", "SKIP_SPLIT_FOL": True}
        dataset = datasets.MotChallenge2DBox(paths | {"SEQ_INFO": {"video": frame_count}})
        evaluator = Evaluator({"PLOT_CURVES": False, "LOG_ON_ERROR": None})
        results = evaluator.evaluate([dataset], [metrics.Identity(), metrics.HOTA()])[0]
    video_metrics = results["MotChallenge2DBox"]["candidate"]["video"]["pedestrian"]
    return 100 * video_metrics["Identity"]["IDF1"], 100 * video_metrics["HOTA"]["HOTA"].mean()


class IdentityScores(NamedTuple):
    idf1: float
    purity: float  # the percentage of matched boxes that are on their track's main person
    mixed_track_count: int  # in which a second person has 15% of the matched boxes, and 10 or more


class IdentityScorer:
    """A quick IDF1 by the same rules as `run_trackeval`."""

    def __init__(self, sequence: AnnotatedVideo) -> None:
        truth = np.loadtxt(sequence.truth_path, delimiter=",")
        self._truth = truth[np.argsort(truth[:, 0], kind="stable")]
        self._is_counted = (self._truth[:, 6] == 1) & (self._truth[:, 7] == 1)
        self._boxes, self._ids = xywh_to_xyxy(self._truth[:, 2:6]), self._truth[:, 1].astype(int)
        self._is_distractor = np.isin(self._truth[:, 7], DISTRACTOR_CLASSES)

    def score_rows(self, rows: BoxRows) -> IdentityScores:
        rows = rows[np.argsort(rows["frame"], kind="stable")]
        overlaps, matches = np.zeros((2, rows["track"].max(initial=0) + 1, self._ids.max() + 2))
        frames, starts = np.unique(rows["frame"], return_index=True)
        truth_bounds = self._truth[:, 0].searchsorted([frames, frames + 1]).T
        box_count, boxes = len(rows), xywh_to_xyxy(rows["box"])
        for start, end, (first, last) in zip(starts, [*starts[1:], len(rows)], truth_bounds, strict=False):
            ious = compute_iou(boxes[start:end, None], self._boxes[first:last])
            ious[ious < 0.5] = 0
            own, true = linear_sum_assignment(ious, maximize=True)
            own, true = own[is_match := ious[own, true] > 0], true[is_match] + first
            ious[own[self._is_distractor[true]]] = 0
            box_count -= self._is_distractor[true].sum()
            matches[rows["track"][start + own], self._ids[true]] += self._is_counted[true]
            own, true = np.nonzero(ious * self._is_counted[first:last])
            overlaps[rows["track"][start + own], self._ids[first + true]] += 1
        correct_count = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
        matches.sort(1)
        return IdentityScores(
            200 * correct_count / (box_count + self._is_counted.sum()),
            100 * matches[:, -1].sum() / max(1, matches.sum()),
            int((matches[:, -2] >= np.maximum(10, 0.15 * matches.sum(1))).sum()),
        )
