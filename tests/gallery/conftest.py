from support.crop_gallery import crop_directory, crop_gallery, door_arguments  # noqa: F401 (fixtures)
