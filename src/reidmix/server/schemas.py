"""The bodies of the API's requests and responses."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from reidmix.gallery.analytics.counts import HourlyCount
from reidmix.matching.grading import Grade
from reidmix.server.workers.camera_state import CameraState
from reidmix.storage.records import RegionKind
from reidmix.storage.repositories.jobs import JobKind, JobState
from reidmix.text import to_valid_text

MAX_ID = 2**53
BodyId = Annotated[int, Field(ge=1, le=MAX_ID)]
BodyIds = Annotated[list[BodyId], Field(max_length=1000)]
Polygons = Annotated[
    list[list[tuple[float, float]] | list[float]],
    Field(
        max_length=100, description="Each is [[x, y], ...] or [x, y, ...], in fractions. Two points are a rectangle."
    ),
]
FileName = Annotated[str, BeforeValidator(to_valid_text)]
Timestamp = Annotated[str | None, Field(description="ISO 8601, with its zone. Null if the source is undated.")]
UnlinkedCount = Annotated[int, Field(description="How many sightings still wait for the background linker.")]


class Schema(BaseModel):
    # A mistyped key must not change what is erased, and no field may be missing from the API's description.
    model_config = ConfigDict(extra="forbid")


class NotesRequest(Schema):
    name: str | None = None
    note: str | None = None


class MergeRequest(Schema):
    people: BodyIds


class SplitRequest(Schema):
    tracks: BodyIds
    to: BodyId | None = None


class RejectRequest(Schema):
    track: BodyId


class ForgetRequest(Schema):
    people: BodyIds = Field(default_factory=list)
    tracks: BodyIds = Field(default_factory=list)
    videos: BodyIds = Field(default_factory=list)
    cameras: list[str] = Field(default_factory=list)
    before: str | None = None
    dry_run: bool = Field(False, description="Answer with what would be erased, and erase nothing.")


class AdaptRequest(Schema):
    minutes: float = Field(10, gt=0, le=1440)


class Error(Schema):
    detail: str
    boxes: list[list[float]] | None = Field(None, description="The people in a photo, if it shows several.")


class Page(Schema):
    next_cursor: str | None = Field(description="The `cursor` of the next page. Null on the last one.")


class Segment(Schema):
    path: FileName
    track: int | None
    first_second: float | None
    last_second: float | None


class Sighting(Segment):
    """`path`, `track` and the seconds are those of its first segment."""

    id: int
    camera: str | None
    start: Timestamp
    end: Timestamp
    person: int | None
    confidence: float | None
    corrected: bool
    verified: bool
    segments: list[Segment]


class ListedSighting(Sighting):
    video: int | None = Field(description="The id of its video, if that is a file.")


class SightingPage(Page):
    total: int
    sightings: list[ListedSighting]


class Video(Schema):
    id: int
    name: FileName
    camera: str | None
    start: Timestamp
    tracks: int
    cover: int | None = Field(description="The id of a sighting that represents it.")
    last_second: float


class VideoPage(Page):
    total: int
    videos: list[Video]


class SightingBoxes(Schema):
    id: int
    person: int | None
    boxes: list[list[float]] = Field(description="Each box's second, and its corners as fractions of the frame.")


class VideoDetail(Video):
    is_available: bool = Field(description="Whether its file is unchanged, so that it can be played.")
    seconds: float
    sightings: list[SightingBoxes]


class Person(Schema):
    id: int
    name: str
    note: str
    wearing: str
    cameras: list[str]
    first: Timestamp
    last: Timestamp
    seconds: float
    tracks: list[Sighting]


class PersonPage(Page):
    total: int
    unlinked: UnlinkedCount
    people: list[Person]


class PersonId(Schema):
    id: int


class LinkResponse(Schema):
    status: Literal["ok"] = "ok"


class Counts(Schema):
    people: int
    counts: list[HourlyCount]
    stays: list[float] = Field(description="Each person's seconds in view, in ascending order.")
    unlinked: UnlinkedCount


class RemainingSighting(Sighting):
    probability: float
    grade: Grade


class ForgetResponse(Schema):
    pictures: int
    sources: list[int]
    sightings: list[int]
    remaining: list[RemainingSighting]


class Match(Segment):
    id: int
    person: int | None
    probability: float
    grade: Grade
    similarity: float | None
    match: bool | None
    threshold: float | None
    camera: str | None
    frame: int | None
    box: list[float] | None
    time: Timestamp
    start: Timestamp
    end: Timestamp
    wearing: str
    confirmed: bool
    segments: list[Segment]


class SearchResult(Schema):
    query: FileName
    found: bool | None
    candidates: int
    calibrated: bool
    understood: list[str] = Field(default_factory=list, description="Only in a search by clothing.")
    not_understood: list[str] = Field(default_factory=list)
    matches: list[Match]


class SearchResponse(Schema):
    results: list[SearchResult]


class EmbedResponse(Schema):
    embeddings: list[list[float]]


class AddResponse(Schema):
    boxes: int


class Job(Schema):
    id: int
    kind: JobKind
    name: str = Field(description="Of an uploaded file.")
    state: JobState
    stage: str = Field(description="What `progress` measures.")
    progress: float
    message: str = Field(description="The outcome, once it has finished.")


class JobPage(Page):
    jobs: list[Job]


class ModelStatus(Schema):
    backbone: str
    adapted: dict[str, Any] | None
    adapting: Job | None


class Region(Schema):
    id: int
    kind: RegionKind
    points: list[tuple[float, float]] = Field(description="Vertices, as fractions of the frame's width and height.")


class FixedObject(Schema):
    id: int
    box: list[float] = Field(description="Left, top, right and bottom, as fractions of the frame.")


class Camera(Schema):
    name: str
    sources: int
    sightings: int
    regions: list[Region]
    fixed_objects: list[FixedObject]


class CameraList(Schema):
    cameras: list[Camera]


class CameraUpdateRequest(Schema):
    ignore_regions: Polygons = Field(default_factory=list)
    privacy_masks: Polygons = Field(default_factory=list)
    remove_regions: BodyIds = Field(default_factory=list)
    remove_fixed_objects: BodyIds = Field(default_factory=list)
    new: bool = Field(False, description="Accept a name that resembles another camera's.")
    dry_run: bool = False


class CameraUpdateResponse(Schema):
    deleted: int = Field(description="Stored sightings.")
    unverifiable: int = Field(description="Those of the deleted whose position cannot be compared with a mask.")
    redacted: int = Field(description="Stored sightings that are blacked out in part, and embedded again.")
    uploads: int = Field(description="Uploaded videos that are replaced by a masked copy.")
    has_footage: bool = Field(description="False if nothing is indexed under this name, which may be misspelled.")


class CameraStatus(Schema):
    name: str
    state: CameraState
    problem: str
    lag: float | None
    people: int


class Status(Schema):
    gallery: FileName
    sightings: int
    cameras: list[str]
    live: list[CameraStatus]
    uploads: list[Job]


class Health(Schema):
    status: Literal["ok", "failing"]
    cameras: dict[CameraState, int]
    disk: Literal["ok", "failing"]
    retention: Literal["ok", "failing"]
    version: str
