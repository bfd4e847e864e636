"""Training components shared by all methods: the trainer, schedules, samplers, augmentation and losses."""
