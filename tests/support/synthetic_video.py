"""Small synthetic videos in which each person is a rectangle with distinct top and bottom colours."""

import av
import numpy as np

WIDTH, HEIGHT, FRAME_RATE = 320, 120, 10
CLOTHING_COLOURS = np.array(
    [[[220, 30, 30], [20, 20, 90]], [[30, 200, 40], [230, 230, 230]], [[240, 220, 20], [10, 10, 10]]]
)


def make_person_crop(person_index):
    return CLOTHING_COLOURS[person_index].astype(np.uint8).repeat(40, 0)[:, None].repeat(32, 1)


def write_video_with_boxes(directory, name, tracks, frame_count=30, rotation=0):
    """Write a video and its box file, and return both paths.

    Each of `tracks` is (track id, person index, first frame, last frame, left).
    """
    directory.mkdir(parents=True, exist_ok=True)
    video_path, boxes_path, lines = directory / f"{name}.mp4", directory / f"{name}.txt", []
    with video_path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", FRAME_RATE, options={"b": "2M"})
        stream.codec_context.width, stream.codec_context.height = (HEIGHT, WIDTH) if rotation % 180 else (WIDTH, HEIGHT)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame_number in range(1, frame_count + 1):
            pixels = np.full((HEIGHT, WIDTH, 3), 110, np.uint8)
            pixels[:8, :8] = 8 * frame_number % 256
            for track_id, person_index, first_frame, last_frame, left in tracks:
                if first_frame <= frame_number <= last_frame:
                    pixels[20:100, left + frame_number : left + frame_number + 32] = make_person_crop(person_index)
                    lines.append(f"{frame_number},{track_id},{left + frame_number},20,32,80,0.9,-1,-1,-1\n")
            rotated = np.ascontiguousarray(np.rot90(pixels, -rotation // 90))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rotated, format="rgb24")))
        container.mux(stream.encode())
    boxes_path.write_text("".join(lines))
    return video_path, boxes_path
