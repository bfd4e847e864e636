"""Parsing of box files from trackers and annotation tools, and crop selection."""

import pytest

from reidmix import InputError, Video
from reidmix.media.box_files import format_boxes, read_boxes
from reidmix.media.tracklets import split_tracks
from support.synthetic_video import HEIGHT, WIDTH, write_video_with_boxes

CANONICAL_TEXT = "1,1,10.5,20,30,60,0.9,-1,-1,-1\n1,2,100,20,30,60,0.8,-1,-1,-1\n2,1,12,20,30,60,0.9,-1,-1,-1\n"


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return Video(write_video_with_boxes(tmp_path_factory.mktemp("videos"), "door", [], frame_count=100)[0])


@pytest.fixture
def box_reader(tmp_path, video):
    def read_text(text):
        (tmp_path / "boxes.txt").write_bytes(text.encode())
        return read_boxes(tmp_path / "boxes.txt", video)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL_TEXT.replace("\n", "\r\n"),
        CANONICAL_TEXT.replace(",", ";").replace(".", ","),
        CANONICAL_TEXT.replace(",", "\t"),
        CANONICAL_TEXT.replace(",", "  "),
        CANONICAL_TEXT.replace(",", ", ").replace("\n", ",\n,,,,\n\n"),
        "Door, 3 March\n\nFrame,ID,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n" + CANONICAL_TEXT,
        "".join(reversed(CANONICAL_TEXT.splitlines(keepends=True))) + CANONICAL_TEXT,
        CANONICAL_TEXT.replace("1,1,", '"1.0","1",'),
        "Note;Score;H;W;Top;Left;Track ID;Frame\nok;0,9;60;30;20;10,5;1;1\n;0,8;60;30;20;100;2;1\n;0,9;60;30;20;12;1;2",
        "frame,id,x,y,w,h\n" + CANONICAL_TEXT,
        "0,1,10.5,20,30,60,0.9\n0,2,100,20,30,60,0.8\n1,1,12,20,30,60,0.9",
        CANONICAL_TEXT + "2,1,200,20,30,60,0.3,-1,-1,-1",
        "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_number\n10.5,20,40.5,80,0,0.9,1,Person,1"
        "\n100,20,130,80,0,0.8,2,person,1\n12,20,42,80,0,0.9,1,person,2\n5,5,90,40,2,0.9,1,car,2",
        ",frame,id,cx,cy,w,h,conf,cls\n0,1,1,25.5,50,30,60,0.9,0\n1,1,2,115,50,30,60,0.8,0\n2,2,1,27,50,30,60,0.9,0"
        "\n3,2,3,50,50,80,30,0.9,2",
        "frame,id,l,t,w,h,conf,x,y,z\n" + CANONICAL_TEXT,
        CANONICAL_TEXT.replace("-1,-1,-1", "0,-1") + "2,3,50,50,80,30,0.87,2,-1",
        CANONICAL_TEXT.replace("-1,-1,-1", "0") + "2,3,50,50,80,30,0.87,2",
        CANONICAL_TEXT.replace("-1,-1,-1", "0.0,-1,-1") + "2,3,50,50,80,30,0.87,2.0,-1,-1",
        CANONICAL_TEXT.replace("-1,-1,-1", "0,7") + "2,3,50,50,80,30,0.87,2,8",
        CANONICAL_TEXT.replace("-1,-1,-1", "person") + "2,3,50,50,80,30,0.87,car",
        CANONICAL_TEXT + "2,3,50,50,80,30,0.87,2,-1,-1",
        "frame,id,l,t,w,h,conf,class\n" + CANONICAL_TEXT.replace("-1,-1,-1", "0") + "2,3,50,50,80,30,0.87,2",
        CANONICAL_TEXT.replace("-1,-1,-1", "1,-1,-1"),
        CANONICAL_TEXT.replace("-1,-1,-1", "4.48,5.50,0"),
        CANONICAL_TEXT.replace("0.9,-1,-1,-1", "0.9,4,5,0").replace("-1,-1,-1", "7,2,0"),
        "frame,id,x,y,w,h,conf,note\n" + CANONICAL_TEXT.replace("-1,-1,-1", "checked"),
    ],
)
def test_read_boxes_accepts_format_variants(box_reader, text):
    assert format_boxes(box_reader(text)) == CANONICAL_TEXT


def test_ground_truth_keeps_only_active_pedestrians(box_reader):
    for header in ("", "frame,id,x,y,w,h,counted,class,visibility\n", "frame,id,x,y,w,h,a,b,c\n"):
        rows = box_reader(header + "1,1,1,1,9,9,1,1,0.5\n1,2,1,1,9,9,0,1,1\n1,3,1,1,9,9,1,7,1\n")
        assert rows["track"].tolist() == [1]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("\n", "contains no boxes"),
        (CANONICAL_TEXT + "-1,1,1,1,9,9,1,-1,-1,-1", "line 4: a frame number must be an integer"),
        (CANONICAL_TEXT + "3,1,1,one,9,9,1,-1,-1,-1", "line 4: .*'one'"),
        (CANONICAL_TEXT + "3,1,10,5,20,9,9,1,-1,-1,-1", "line 4: expected 10 cells, got 11"),
        ("1,1,1,nan,9,9", "line 1: a number is missing or not finite"),
        ("0.5,0.5,0.1,0.2,0.9,0", "must be an integer"),
        ("1,1,1,1,9", "has 5 columns"),
        ("".join(f"1,1,{n},5,9,9\n" for n in range(9)), "too many duplicate ids"),
        ("frame,id,x,y,w,h\n1,1,7,10,20,30,60", "7 cells, and its header names 6"),
        ("frame,id,x,y,w,h\n1,1,10,5,20,5,30,5,60,5", "decimal commas"),
        ("frame,id,x,y,w,h,label\n1,1,7,10,20,30,car", r"none of its classes \(car\)"),
        ("1,1,7,10,20,30,0.87,2,-1", r"none of its classes \(2\)"),
        ("frame,id,x,y,w,h,class\n1,1,7,10,20,30,2", r"none of its classes \(2\)"),
        ("who,frame,x,y,w,h\n1,1,1,1,9,9", "has the columns"),
        ("101,1,1,1,9,9", "has boxes in frame 101"),
        ("1,1,0.2,0.2,0.1,0.5", "not fractions of the frame"),
        ("".join(f"{n},1,{30 * n},20,30,60\n" for n in range(1, 21)), "10 of 20 boxes lie outside"),
        ("".join(f"{n},1,{10 * n},20,{10 * n + 30},80\n" for n in range(1, 21)), "seem to be left, top, right, bottom"),
    ],
)
def test_read_boxes_rejects_invalid_input_with_cause(box_reader, text, expected_message):
    with pytest.raises(InputError, match=rf"boxes\.txt.*{expected_message}"):
        box_reader(text)


def test_read_boxes_drops_empty_and_outside_boxes(box_reader, caplog):
    boxes = box_reader(CANONICAL_TEXT + "3,1,5,5,0,60,1,-1,-1,-1\n4,1,5,5,30,-6,1,-1,-1,-1\n5,1,999,5,30,60,1,-1,-1,-1")
    assert format_boxes(boxes) == CANONICAL_TEXT
    assert "dropped 3 of 6 rows: the boxes are empty or outside" in caplog.text


def test_split_tracks_selects_unoccluded_frames(box_reader):
    lines = [f"{n},1,100,20,30,60" for n in range(1, 101)] + [f"{n},2,100,25,30,60" for n in range(1, 41)]
    rows = box_reader("\n".join([*lines, "1,-1,5,5,9,20", "2,-1,5,5,9,20"]))
    *untracked, occluded, occluder = split_tracks(rows, WIDTH, HEIGHT)
    assert [len(track.rows) for track in untracked] == [1, 1]
    assert len(occluded.rows) == 100
    assert len(occluded.crop_rows) == 5
    assert len(occluder.crop_rows) == 8
    assert occluded.crop_rows["frame"].min() > 40


def test_class_names_are_read_from_labels_file(box_reader, tmp_path, caplog):
    (tmp_path / "labels.txt").write_text("car\nperson\n")
    assert box_reader("1,1,1,1,9,9,1,2,1\n1,2,1,1,9,9,1,2,1\n1,3,1,1,9,9,1,1,1")["track"].tolist() == [1, 2]
    assert "dropped 1 of 3 rows: non-person classes (car)" in caplog.text


def test_large_track_ids_remain_distinct(box_reader):
    ids = [2**53 + 1, 2**53 + 2, 2**64, 2**64 + 1]
    tracks = set(box_reader("".join(f"1,{track_id},1,1,9,9\n" for track_id in ids))["track"].tolist())
    assert len(tracks) == 4
    assert tracks >= set(ids[:2])


def test_read_boxes_reads_yolo_directory(video, tmp_path):
    (tmp_path / "door_2.txt").write_text("0 0.5 0.5 0.1 0.5 7\n2 0.2 0.2 0.1 0.1 8\n")
    (tmp_path / "door_10.txt").write_text("0 0.5 0.5 0.1 0.5 0.75 7\n0 0.25 0.5 0.1 0.5 0.5\n")
    (tmp_path / "door_11.txt").write_text("")
    (tmp_path / "hall_1.txt").write_text("0 0.5 0.5 0.1 0.5 9\n")
    rows = ["2,7,144,30,32,60,1", "10,-1,64,30,32,60,0.5", "10,7,144,30,32,60,0.75"]
    assert format_boxes(read_boxes(tmp_path, video)) == "".join(f"{row},-1,-1,-1\n" for row in rows)
