"""Track people with Ultralytics' BoT-SORT (AGPL) and reidmix's embeddings, and print MOTChallenge rows.

pip install ultralytics lap
YOLO_OFFLINE=1 python examples/track_with_ultralytics.py VIDEO DETECTIONS.txt [MODEL]
"""

import sys

import numpy as np
from detections import print_track, read_detections
from ultralytics.engine.results import Boxes
from ultralytics.trackers import BOTSORT
from ultralytics.utils import YAML, IterableSimpleNamespace
from ultralytics.utils.checks import check_yaml

from reidmix.deploy.trackers import Ultralytics

video, detections, *model = sys.argv[1:]
tracker = BOTSORT(IterableSimpleNamespace(**YAML.load(check_yaml("botsort.yaml"))))
Ultralytics(*model).attach(tracker)
for frame_number, frame, xyxy, confidence in read_detections(video, detections):
    boxes = Boxes(np.column_stack([xyxy, confidence, np.zeros(len(xyxy))]), frame.shape[:2])
    for row in tracker.update(boxes, frame):
        print_track(frame_number, row[4], row[:4])
