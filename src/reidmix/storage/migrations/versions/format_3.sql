-- The tables of format 3, frozen. `storage/schema.py` describes them.

CREATE TABLE state (
    last_sighting_id BIGINT DEFAULT '0' NOT NULL,
    sighting_count BIGINT DEFAULT '0' NOT NULL,
    sighting_bytes BIGINT DEFAULT '0' NOT NULL,
    max_duration DOUBLE DEFAULT '0' NOT NULL,
    epoch BIGINT DEFAULT '0' NOT NULL,
    link_options JSON
);

CREATE TABLE models (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    state TEXT NOT NULL,
    file_name TEXT NOT NULL,
    aliases JSON NOT NULL,
    dimension INTEGER NOT NULL,
    hyperplanes BLOB NOT NULL
);

CREATE TABLE owned_files (
    name TEXT NOT NULL,
    size_bytes BIGINT DEFAULT '0' NOT NULL,
    source_id INTEGER,
    PRIMARY KEY (name),
    FOREIGN KEY(source_id) REFERENCES sources (id) ON DELETE SET NULL
);
CREATE INDEX ix_owned_files_source_id ON owned_files (source_id);

CREATE TABLE cameras (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    name_key TEXT NOT NULL,
    timezone TEXT,
    clock_offset_seconds DOUBLE DEFAULT '0' NOT NULL,
    UNIQUE (name_key)
);

CREATE TABLE sources (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    state TEXT NOT NULL,
    content_hash BLOB NOT NULL,
    path BLOB,
    file_stem BLOB,
    camera_id INTEGER,
    start_time DOUBLE,
    utc_offset INTEGER,
    indexed_time DOUBLE,
    retention_time DOUBLE,
    detector TEXT,
    fps DOUBLE,
    frame_count BIGINT DEFAULT '0' NOT NULL,
    resume_frame BIGINT,
    path_hash BLOB,
    first_packet_hash BLOB,
    frame_fingerprints BLOB,
    erased_frame_count BIGINT DEFAULT '0' NOT NULL,
    is_sealed BOOLEAN DEFAULT '0' NOT NULL,
    UNIQUE (content_hash),
    FOREIGN KEY(camera_id) REFERENCES cameras (id)
);
CREATE INDEX ix_sources_camera_start ON sources (camera_id, start_time);
CREATE INDEX ix_sources_file_stem ON sources (file_stem);
CREATE INDEX ix_sources_first_packet_hash ON sources (first_packet_hash);
CREATE INDEX ix_sources_path ON sources (path);
CREATE INDEX ix_sources_path_hash ON sources (path_hash);
CREATE INDEX ix_sources_retention_time ON sources (retention_time);
CREATE INDEX ix_sources_state_kind ON sources (state, kind);

CREATE TABLE source_copies (
    source_id INTEGER NOT NULL,
    path BLOB NOT NULL,
    PRIMARY KEY (source_id, path),
    FOREIGN KEY(source_id) REFERENCES sources (id) ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX ix_source_copies_path ON source_copies (path);

CREATE TABLE file_signatures (
    path_hash BLOB NOT NULL,
    signature BLOB NOT NULL,
    content_hash BLOB NOT NULL,
    source_id INTEGER NOT NULL,
    PRIMARY KEY (path_hash),
    FOREIGN KEY(source_id) REFERENCES sources (id) ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX ix_file_signatures_source_id ON file_signatures (source_id);

CREATE TABLE sightings (
    id INTEGER NOT NULL,
    sort_key BIGINT NOT NULL,
    kind INTEGER NOT NULL,
    camera_id INTEGER,
    start_time DOUBLE,
    end_time DOUBLE,
    retention_time DOUBLE NOT NULL,
    crop_count INTEGER NOT NULL,
    blob_directory TEXT NOT NULL,
    size_bytes BIGINT NOT NULL,
    revision INTEGER DEFAULT '0' NOT NULL,
    person_id INTEGER,
    confidence DOUBLE,
    correction INTEGER DEFAULT '0' NOT NULL,
    PRIMARY KEY (id),
    FOREIGN KEY(camera_id) REFERENCES cameras (id),
    FOREIGN KEY(person_id) REFERENCES people (id)
);
CREATE INDEX ix_sightings_camera_time ON sightings (camera_id, start_time, end_time);
CREATE INDEX ix_sightings_person ON sightings (person_id, kind);
CREATE INDEX ix_sightings_retention_time ON sightings (retention_time);
CREATE INDEX ix_sightings_start_time ON sightings (start_time);

CREATE TABLE segments (
    sighting_id INTEGER NOT NULL,
    position INTEGER NOT NULL,
    source_id INTEGER NOT NULL,
    track_id BIGINT,
    first_frame BIGINT NOT NULL,
    last_frame BIGINT NOT NULL,
    first_second DOUBLE NOT NULL,
    last_second DOUBLE NOT NULL,
    PRIMARY KEY (sighting_id, position),
    FOREIGN KEY(sighting_id) REFERENCES sightings (id) ON DELETE CASCADE,
    FOREIGN KEY(source_id) REFERENCES sources (id)
) WITHOUT ROWID;
CREATE INDEX ix_segments_source_frame ON segments (source_id, last_frame);
CREATE INDEX ix_segments_source_track ON segments (source_id, track_id);

CREATE TABLE changes (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    sighting_id BIGINT NOT NULL
);

CREATE TABLE staged_embeddings (
    sighting_id INTEGER NOT NULL,
    PRIMARY KEY (sighting_id),
    FOREIGN KEY(sighting_id) REFERENCES sightings (id) ON DELETE CASCADE
);

CREATE TABLE tombstones (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    source_id INTEGER NOT NULL,
    first_frame BIGINT NOT NULL,
    last_frame BIGINT NOT NULL,
    camera_id INTEGER,
    start_time DOUBLE,
    end_time DOUBLE,
    boxes BLOB NOT NULL,
    FOREIGN KEY(source_id) REFERENCES sources (id) ON DELETE CASCADE,
    FOREIGN KEY(camera_id) REFERENCES cameras (id) ON DELETE SET NULL
);
CREATE INDEX ix_tombstones_camera_time ON tombstones (camera_id, start_time);
CREATE INDEX ix_tombstones_source_frame ON tombstones (source_id, last_frame);

CREATE TABLE people (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    merged_into INTEGER,
    version INTEGER DEFAULT '0' NOT NULL,
    sighting_count BIGINT DEFAULT '0' NOT NULL,
    dwell_seconds DOUBLE DEFAULT '0' NOT NULL,
    FOREIGN KEY(merged_into) REFERENCES people (id) ON DELETE CASCADE
);
CREATE INDEX ix_people_merged_into ON people (merged_into);

CREATE TABLE person_notes (
    person_id INTEGER NOT NULL,
    padding BLOB NOT NULL,
    name TEXT NOT NULL,
    note TEXT NOT NULL,
    PRIMARY KEY (person_id),
    FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
);

CREATE TABLE rejections (
    sighting_id INTEGER NOT NULL,
    person_id INTEGER NOT NULL,
    PRIMARY KEY (sighting_id, person_id),
    FOREIGN KEY(sighting_id) REFERENCES sightings (id) ON DELETE CASCADE,
    FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX ix_rejections_person_id ON rejections (person_id);

CREATE TABLE hourly_counts (
    camera_id BIGINT NOT NULL,
    hour_start BIGINT NOT NULL,
    utc_offset INTEGER NOT NULL,
    person_count INTEGER NOT NULL,
    PRIMARY KEY (camera_id, hour_start, utc_offset)
) WITHOUT ROWID;

CREATE TABLE jobs (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL,
    state TEXT NOT NULL,
    parameters JSON NOT NULL,
    message TEXT DEFAULT '' NOT NULL,
    request_key TEXT,
    created_time DOUBLE NOT NULL
);
CREATE INDEX ix_jobs_kind_state ON jobs (kind, state);
CREATE INDEX ix_jobs_request_key ON jobs (request_key);

CREATE TABLE camera_regions (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    camera_id INTEGER NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    points JSON NOT NULL,
    FOREIGN KEY(camera_id) REFERENCES cameras (id) ON DELETE CASCADE
);
CREATE INDEX ix_camera_regions_camera_id ON camera_regions (camera_id);

CREATE TABLE region_events (
    region_id INTEGER NOT NULL,
    start_time DOUBLE NOT NULL,
    sighting_id INTEGER NOT NULL,
    end_time DOUBLE NOT NULL,
    is_forward BOOLEAN,
    PRIMARY KEY (region_id, start_time, sighting_id),
    FOREIGN KEY(region_id) REFERENCES camera_regions (id) ON DELETE CASCADE,
    FOREIGN KEY(sighting_id) REFERENCES sightings (id) ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX ix_region_events_sighting_id ON region_events (sighting_id);

CREATE TABLE person_tags (
    person_id INTEGER NOT NULL,
    tag TEXT NOT NULL,
    PRIMARY KEY (person_id, tag),
    FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX ix_person_tags_tag ON person_tags (tag);

CREATE TABLE corrections (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    person_id INTEGER NOT NULL,
    user_id INTEGER,
    action TEXT NOT NULL,
    created_time DOUBLE NOT NULL,
    padding BLOB NOT NULL,
    previous_state JSON NOT NULL,
    FOREIGN KEY(person_id) REFERENCES people (id) ON DELETE CASCADE,
    FOREIGN KEY(user_id) REFERENCES users (id) ON DELETE SET NULL
);
CREATE INDEX ix_corrections_person_id ON corrections (person_id);

CREATE TABLE users (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    password_hash TEXT NOT NULL,
    UNIQUE (name)
);

CREATE TABLE credentials (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    user_id INTEGER NOT NULL,
    kind TEXT NOT NULL,
    secret_hash BLOB NOT NULL,
    expiry_time DOUBLE,
    FOREIGN KEY(user_id) REFERENCES users (id) ON DELETE CASCADE,
    UNIQUE (secret_hash)
);
CREATE INDEX ix_credentials_user_id ON credentials (user_id);

CREATE TABLE backups (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT,
    path BLOB NOT NULL,
    created_time DOUBLE NOT NULL
);
