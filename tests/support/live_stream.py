"""A live MPEG-TS stream with video and audio, served over HTTP on loopback."""

import itertools
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np

FRAME_RATE, SAMPLE_RATE = 10, 48_000


class LiveStream(ThreadingHTTPServer):
    """`stall_video` ends the video of the open connections. Their audio continues, and later ones are unaffected."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _StreamHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/camera.ts"
        self.connection_count = self.stalled_count = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception_info):
        self.shutdown()
        super().__exit__(*exception_info)

    def stall_video(self):
        self.stalled_count = self.connection_count


class _StreamHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.connection_count += 1
        connection_number = self.server.connection_count
        self.send_response(200)
        self.end_headers()
        with (
            suppress(OSError, av.FFmpegError),
            av.open(self.wfile, "w", "mpegts", {"flush_packets": "1", "max_interleave_delta": "1"}) as container,
        ):
            video = container.add_stream("mpeg2video", FRAME_RATE, options={"g": "2"}, width=320, height=240)
            audio = container.add_stream("mp2", SAMPLE_RATE, layout="mono")
            pixels = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
            for index in itertools.count():
                silence = np.zeros((1, SAMPLE_RATE // FRAME_RATE), np.int16)
                samples = av.AudioFrame.from_ndarray(silence, "s16", "mono")
                samples.sample_rate, samples.pts = SAMPLE_RATE, index * silence.size
                packets = audio.encode(samples)
                if connection_number > self.server.stalled_count:
                    packets += video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
                container.mux(packets)
                time.sleep(1 / FRAME_RATE)

    def log_message(self, *_):
        pass
