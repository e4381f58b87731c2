use std::{iter, ops::RangeInclusive, path::Path};

use tempfile::{TempDir, tempdir};

use super::*;

fn commit(revision: Revision, value_bytes: usize) -> Commit {
    let put = Write::Put { key: "put".into(), value: vec![revision as u8; value_bytes].into() };
    Commit { revision, writes: vec![Write::Delete { key: "gone".into() }, put] }
}

/// Opens the journal of a store whose sled has revision 1, and flushes each of `revisions` by itself.
fn extend(folder: &Path, revisions: RangeInclusive<Revision>, value_bytes: usize) -> Journal {
    let mut journal = Journal::open(folder.into(), 1, 0, drop).unwrap();
    revisions.for_each(|revision| journal.append(iter::once(&commit(revision, value_bytes))).unwrap());
    journal
}

fn replayed(folder: &TempDir, after: Revision) -> Result<Vec<Revision>, String> {
    let mut revisions = Vec::new();
    let opened = Journal::open(folder.path().into(), after, 0, |commit| revisions.push(commit.revision));
    opened.map(|_| revisions).map_err(|error| error.to_string())
}

fn flip(file: &Path, position: usize) {
    let mut bytes = fs::read(file).unwrap();
    bytes[position] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[test]
fn commits_come_back_as_they_were_written() {
    let folder = tempdir().unwrap();
    let commits = [commit(2, 0), commit(3, 1), commit(4, 300_000)];
    Journal::open(folder.path().into(), 1, 0, drop).unwrap().append(commits.iter()).unwrap();
    let mut read = Vec::new();
    Journal::open(folder.path().into(), 1, 0, |commit| read.push(commit)).unwrap();
    assert!(read == commits);
    assert_eq!(
        encode(commits.iter()).len(),
        FRAME_HEADER_BYTES + commits.iter().map(encoded_len).sum::<usize>()
    );
    assert_eq!(replayed(&folder, 3), Ok(vec![4]));
}

fn set_length(file: &Path, length: usize) {
    File::options().write(true).open(file).unwrap().set_len(length as u64).unwrap();
}

#[test]
fn a_torn_frame_is_dropped_and_its_revision_is_used_again() {
    let frame = encode(iter::once(&commit(2, 10))).len();
    for cut in 0..2 * frame {
        let folder = tempdir().unwrap();
        let file = extend(folder.path(), 2..=3, 10).path(2);
        set_length(&file, cut);
        // The first frame brings the zeros on which the second lands.
        if cut > frame {
            set_length(&file, frame + PADDING_BYTES);
        }
        let torn = 2 + (cut / frame) as Revision;
        assert_eq!(replayed(&folder, 1), Ok((2..torn).collect()));
        extend(folder.path(), torn..=4, 5);
        assert_eq!(replayed(&folder, 1), Ok(vec![2, 3, 4]));
    }
}

#[test]
fn a_frame_that_outgrows_the_padding_is_torn_if_the_file_ends_within_it() {
    let folder = tempdir().unwrap();
    let mut journal = extend(folder.path(), 2..=2, 10);
    let padded_length = journal.path(2).metadata().unwrap().len() as usize;
    journal.append(iter::once(&commit(3, 2 * PADDING_BYTES))).unwrap();
    for length in [padded_length + 4096, padded_length] {
        set_length(&journal.path(2), length);
        assert_eq!(replayed(&folder, 1), Ok(vec![2]));
    }
}

#[test]
fn a_file_that_is_cut_short_within_a_frame_is_refused() {
    let (folder, frame) = (tempdir().unwrap(), encode(iter::once(&commit(2, 10))).len());
    let file = extend(folder.path(), 2..=4, 10).path(2);
    for length in [3 * frame - 1, frame + FRAME_HEADER_BYTES] {
        set_length(&file, length);
        assert_eq!(replayed(&folder, 1), Err("`journal/00000000000000000002` is corrupt".into()));
    }
}

#[test]
fn a_flipped_bit_is_refused_unless_it_lengthens_the_last_frame() {
    let (folder, frame) = (tempdir().unwrap(), encode(iter::once(&commit(2, 10))).len());
    let file = extend(folder.path(), 2..=4, 10).path(2);
    let corrupt = Err("`journal/00000000000000000002` is corrupt".into());
    let last_length = |file| (&fs::read(file).unwrap()[2 * frame..]).get_u32();
    let true_length = last_length(&file);
    for position in 0..3 * frame {
        flip(&file, position);
        let expected = if last_length(&file) > true_length { Ok(vec![2, 3]) } else { corrupt.clone() };
        assert_eq!(replayed(&folder, 1), expected, "byte {position}");
        flip(&file, position);
    }
}

#[test]
fn a_frame_is_torn_whichever_of_its_sectors_missed_the_disk() {
    let overhead = encode(iter::once(&commit(2, 0))).len();
    // The second frame's header lies within a sector, or across two in every way.
    for frame in (2048 - FRAME_HEADER_BYTES..=2048).chain([2000]) {
        for sector in (frame - frame % SECTOR_BYTES..2 * frame).step_by(SECTOR_BYTES) {
            let folder = tempdir().unwrap();
            let file = extend(folder.path(), 2..=3, frame - overhead).path(2);
            let (mut bytes, lost) = (fs::read(&file).unwrap(), sector.max(frame)..sector + SECTOR_BYTES);
            let expected = if is_blank(&bytes[lost.clone()]) { vec![2, 3] } else { vec![2] };
            bytes[lost].fill(0);
            fs::write(file, bytes).unwrap();
            assert_eq!(replayed(&folder, 1), Ok(expected), "sector {sector} of frames of {frame}");
        }
    }
}

#[test]
fn files_that_overlap_are_refused() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    extend(folder.path(), 2..=2, 10);
    extend(folder.path(), 3..=3, 10);
    fs::copy(extend(other.path(), 2..=3, 10).path(2), folder.path().join("00000000000000000002")).unwrap();
    assert_eq!(replayed(&folder, 1), Err("`journal/00000000000000000003` is corrupt".into()));
}

#[test]
fn files_go_once_sled_has_all_of_their_commits() {
    let folder = tempdir().unwrap();
    let mut journal = extend(folder.path(), 2..=7, FILE_BYTES as usize / 2);
    assert_eq!(files_in(folder.path()).unwrap(), [2, 4, 6]);
    assert_eq!(journal.bytes(), Journal::open(folder.path().into(), 1, 0, drop).unwrap().bytes());
    assert!(Journal::open(folder.path().into(), 4, 8, drop).is_err());
    assert_eq!(files_in(folder.path()).unwrap(), [2, 4, 6]);
    assert_eq!(replayed(&folder, 4), Ok(vec![5, 6, 7]));
    assert_eq!(files_in(folder.path()).unwrap(), [4, 6]);
    assert_eq!(replayed(&folder, 1), Err("`journal` has lost the commits from 2 to 3".into()));

    journal.append(iter::once(&commit(8, 1))).unwrap();
    journal.end_file();
    journal.append(iter::once(&commit(9, 1))).unwrap();
    remove_through(folder.path(), 8).unwrap();
    assert_eq!(files_in(folder.path()).unwrap(), [9]);
    assert_eq!(replayed(&folder, 8), Ok(vec![9]));
}

#[test]
fn revisions_may_skip_and_damage_at_the_skip_is_refused() {
    const FAR: Revision = 1 << 50;
    let folder = tempdir().unwrap();
    extend(folder.path(), 2..=2, 10);
    let file = extend(folder.path(), FAR..=FAR + 1, 10).path(3);
    extend(folder.path(), FAR + 2..=FAR + 2, 10);
    assert_eq!(replayed(&folder, 1), Ok(vec![2, FAR, FAR + 1, FAR + 2]));
    flip(&file, 20);
    assert_eq!(replayed(&folder, 1), Err("`journal/00000000000000000003` is corrupt".into()));
    flip(&file, 20);
    assert_eq!(replayed(&folder, FAR), Ok(vec![FAR + 1, FAR + 2]));
}
