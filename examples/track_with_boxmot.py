"""Track people with boxmot's BoT-SORT (AGPL) and reidmix's embeddings, and print MOTChallenge rows.

pip install boxmot
python examples/track_with_boxmot.py VIDEO DETECTIONS.txt [MODEL]
"""

import sys

import numpy as np
from boxmot import BotSort
from detections import print_track, read_detections

from reidmix.deploy.trackers import Boxmot

video, detections, *model = sys.argv[1:]
adapter = Boxmot(*model)
tracker = BotSort(reid_model=adapter, appearance_thresh=adapter.appearance_thresh)
for frame_number, frame, xyxy, confidence in read_detections(video, detections):
    for row in tracker.update(np.column_stack([xyxy, confidence, np.zeros(len(xyxy))]), frame):
        print_track(frame_number, row[4], row[:4])
