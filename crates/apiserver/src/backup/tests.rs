use serde_json::json;

use super::*;

fn backup(entries: &[(&str, Vec<u8>)]) -> Backup {
    let header = json!({
        "taken": "2026-01-01T00:00:00Z",
        "revision": 7,
        "serviceRange": "10.96.0.0/16",
        "keys": {"authority": "a", "token": "t"},
    });
    let entries = entries.iter().map(|(key, value)| ((*key).into(), value.clone().into())).collect();
    Backup { header: serde_json::from_value(header).unwrap(), entries }
}

fn file(backup: Backup) -> Vec<u8> {
    backup.into_pieces().flatten().collect()
}

#[test]
fn entries_of_any_size_come_back_and_travel_in_small_pieces() {
    let entries = [("empty", Vec::new()), ("large", vec![7; 3 * PIECE_BYTES]), ("small", vec![1])];
    assert!(backup(&entries).into_pieces().all(|piece| piece.len() <= PIECE_BYTES));
    assert_eq!(Backup::read(&file(backup(&entries))[..]).unwrap().entries, backup(&entries).entries);
}

#[test]
fn any_changed_missing_or_added_byte_is_refused() {
    let whole = file(backup(&[("a", b"one".into()), ("b", b"two".into())]));
    assert!(Backup::read(&whole[..]).is_ok());
    for position in 0..whole.len() {
        let mut changed = whole.clone();
        changed[position] ^= 1;
        assert!(Backup::read(&changed[..]).is_err(), "changed at {position}");
        assert!(Backup::read(&whole[..position]).is_err(), "cut at {position}");
    }
    assert!(matches!(Backup::read(&[&whole[..], b"\n"].concat()[..]), Err(ReadError::Checksum)));
}

#[test]
fn another_kind_of_file_is_told_apart_without_being_read() {
    assert!(matches!(Backup::read(io::repeat(0)), Err(ReadError::Foreign)));
    assert!(matches!(Backup::read(&b"flyball-backup 2\n"[..]), Err(ReadError::UnknownFormat)));
}

#[test]
fn a_restore_ends_every_term_and_passes_every_revision() {
    let keys = [
        "objects/leases.coordination.k8s.io/a/led",
        "objects/leases.coordination.k8s.io/a/other",
        "terms/a/led",
    ];
    let image = |now| backup(&keys.map(|key| (key, Vec::new()))).into_image(now);
    assert_eq!(image(Timestamp::MIN).entries, [(keys[1].into(), Bytes::new())]);
    assert!(image(Timestamp::MIN).beyond >= 1_000_000_007);
    assert_eq!(image(Timestamp::from_second(1_800_000_000).unwrap()).beyond, 1_800_000_000_000_000);
}
