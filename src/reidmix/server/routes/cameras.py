"""Routes that list and change the regions and fixed objects of cameras."""

from typing import Annotated, cast

from fastapi import APIRouter, Path

from reidmix.gallery.cameras.settings import RegionEffect
from reidmix.server import schemas
from reidmix.server.dependencies import ClientAddress, CurrentService

router = APIRouter(prefix="/api")


@router.get("/cameras")
def list_cameras(service: CurrentService) -> schemas.CameraList:
    """Each camera's regions and fixed objects. The answer is that of `reidmix cameras --json`."""
    return schemas.CameraList(cameras=[schemas.Camera(**camera.as_dict()) for camera in service.gallery.list_cameras()])


@router.patch("/cameras/{name:path}")
def update_camera(
    service: CurrentService,
    client: ClientAddress,
    name: Annotated[str, Path(max_length=300)],
    body: schemas.CameraUpdateRequest,
) -> schemas.CameraUpdateResponse:
    """Add or remove regions, or remove fixed objects. New regions delete stored sightings, without asking."""
    effect = cast(RegionEffect, service.gallery.update_camera(name, client=client, **body.model_dump()))
    return schemas.CameraUpdateResponse(**effect._asdict())
