"""The record files, against a dictionary."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reidmix.storage.embedding_files import SHARD_RECORDS, MissingRecord, RecordFiles
from reidmix.storage.private_files import Permissions

PERMISSIONS = Permissions(0o600)
IDS = st.lists(
    st.integers(1, 40) | st.integers(SHARD_RECORDS - 3, SHARD_RECORDS + 3) | st.integers(1, 3 * SHARD_RECORDS),
    unique=True,
)


@given(st.lists(st.tuples(st.booleans(), IDS), max_size=6), st.randoms())
def test_reads_agree_with_a_dictionary(operations, random):
    expected, rng = {}, np.random.default_rng(0)
    with TemporaryDirectory() as directory:
        files = RecordFiles(Path(directory), ".records", "<u8", 3)
        for is_write, ids in operations:
            if is_write:
                records = rng.integers(0, 3, (len(ids), 3)).astype("<u8")
                files.write(np.array(ids, np.int64), records, PERMISSIONS)
                expected |= zip(ids, records.tolist(), strict=True)
            else:
                files.erase(np.array(ids, np.int64))
                expected |= {key: [0, 0, 0] for key in expected.keys() & set(ids)}
        ids = random.choices(list(expected), k=2 * len(expected))  # in any order, with repeats
        assert files.read(np.array(ids, np.int64)).tolist() == [expected[key] for key in ids]


@pytest.mark.parametrize("ids", [[1, 6], [1, 9000], [SHARD_RECORDS]])
def test_record_beyond_the_file_is_reported(tmp_path, ids):
    files = RecordFiles(tmp_path, ".records", "<u8", 3)
    files.write(np.array([1, 5]), np.ones((2, 3)), PERMISSIONS)
    assert files.contains(np.array([1, 5]))
    assert not files.contains(np.array(ids))
    with pytest.raises(MissingRecord) as error:
        files.read(np.array(ids))
    assert error.value.sighting_id == ids[-1]
