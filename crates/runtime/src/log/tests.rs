use flyball_api::proto::LogRequest;

use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn text(reader: &mut Reader) -> String {
    String::from_utf8(reader.read().unwrap()).unwrap()
}

#[test]
fn each_option_selects_its_part() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    let mut writer = Writer::create(path.clone()).unwrap();
    for (second, output) in [(1, "one\ntw"), (2, "o F\n\n"), (3, "four")] {
        writer.write("stdout", output.as_bytes(), at(second)).unwrap();
    }
    let all = LogRequest::default;
    for (request, expected) in [
        (all(), "one\ntwo F\n\nfour"),
        (LogRequest { tail_lines: Some(3), ..all() }, "two F\n\nfour"),
        (LogRequest { tail_lines: Some(u64::MAX), ..all() }, "one\ntwo F\n\nfour"),
        (LogRequest { since_unix_seconds: Some(3), ..all() }, "four"),
        (LogRequest { limit_bytes: Some(5), ..all() }, "one\nt"),
        (
            LogRequest { timestamps: true, tail_lines: Some(3), limit_bytes: Some(37), ..all() },
            "1970-01-01T00:00:01.000000000Z two F\n",
        ),
    ] {
        assert_eq!(text(&mut Reader::open(path.clone(), &request).unwrap()), expected, "{request:?}");
    }
}

#[test]
fn a_follower_keeps_its_place_while_the_size_stays_capped() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    let mut writer = Writer { capacity: 80, ..Writer::create(path.clone()).unwrap() };
    let mut follower = Reader::open(path.clone(), &LogRequest::default()).unwrap();
    for pair in 0..10 {
        for line in [format!("{pair}a\n"), format!("{pair}b\n")] {
            writer.write("stderr", line.as_bytes(), at(0)).unwrap();
        }
        assert_eq!(text(&mut follower), format!("{pair}a\n{pair}b\n"));
    }
    assert_eq!(text(&mut Reader::open(path, &LogRequest::default()).unwrap()), "8a\n8b\n9a\n9b\n");
}

#[test]
fn a_long_termination_message_is_cut_between_characters() {
    let folder = tempfile::tempdir().unwrap();
    let (file, log, long) = (folder.path().join("message"), folder.path().join("log"), "€".repeat(2000));
    fs::write(&file, &long).unwrap();
    Writer::create(log.clone()).unwrap().write("stdout", long.as_bytes(), at(0)).unwrap();
    assert_eq!(termination_message(Some(&file), None), "€".repeat(MESSAGE_BYTES / 3));
    assert_eq!(termination_message(None, Some(&log)), "€".repeat(TAIL_BYTES / 3));
}
