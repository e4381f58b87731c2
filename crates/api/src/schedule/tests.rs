use super::*;

/// The next three slots, in UTC. Each must also be found when searching backwards.
fn slots(text: &str, zone: &str, start: &str) -> String {
    let (schedule, zone): (Schedule, _) = (text.parse().unwrap(), time_zone(zone).unwrap());
    let next = |time: &Timestamp| schedule.next_after(*time, &zone);
    let slots: Vec<_> = std::iter::successors(next(&start.parse().unwrap()), next).take(3).collect();
    for pair in slots.windows(2) {
        let just_before = pair[1] - jiff::SignedDuration::from_secs(1);
        assert_eq!(schedule.latest_at_or_before(pair[1], &zone), Some(pair[1]), "{text}");
        assert_eq!(schedule.latest_at_or_before(just_before, &zone), Some(pair[0]), "{text}");
    }
    slots.iter().map(|slot| slot.strftime("%y-%m-%d %H:%M").to_string()).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_dialect() {
    for (text, expected) in [
        ("*/20 * * * *", "25-01-01 00:20, 25-01-01 00:40, 25-01-01 01:00"),
        ("50/5 9 ? * Mon-tue", "25-01-06 09:50, 25-01-06 09:55, 25-01-07 09:50"),
        ("0 0 13 * 5", "25-01-03 00:00, 25-01-10 00:00, 25-01-13 00:00"),
        ("0 0 29 feb *", "28-02-29 00:00, 32-02-29 00:00, 36-02-29 00:00"),
        ("@weekly", "25-01-05 00:00, 25-01-12 00:00, 25-01-19 00:00"),
        ("@every 1h30m", "25-01-01 01:30, 25-01-01 03:00, 25-01-01 04:30"),
        ("0 0 31 2 *", ""),
    ] {
        assert_eq!(slots(text, "UTC", "2025-01-01T00:00Z"), expected, "{text}");
    }
}

#[test]
fn a_change_of_the_clocks_runs_nothing_twice() {
    for (text, start, expected) in [
        ("30 2 * * *", "2025-03-29T00:00Z", "25-03-29 01:30, 25-03-31 00:30, 25-04-01 00:30"),
        ("30 2 * * *", "2025-10-25T00:00Z", "25-10-25 00:30, 25-10-26 00:30, 25-10-27 01:30"),
        ("30 * * * *", "2025-10-26T00:00Z", "25-10-26 00:30, 25-10-26 01:30, 25-10-26 02:30"),
    ] {
        assert_eq!(slots(text, "Europe/Paris", start), expected, "{text}");
    }
}

#[test]
fn searches_end_at_the_ends_of_time() {
    for text in ["@yearly", "@every 2000000h"] {
        let schedule: Schedule = text.parse().unwrap();
        assert_eq!(schedule.next_after(Timestamp::MAX, &TimeZone::UTC), None);
        assert_eq!(schedule.latest_at_or_before(Timestamp::MIN, &TimeZone::UTC), None);
    }
}

#[test]
fn other_dialects_are_refused() {
    let fields = ["", "* * * *", "* * * * * *", "60 * * * *", "* * 0 * *", "* * * * 7", "5-1 * * * *"];
    let extensions =
        ["*/0 * * * *", "* * L * *", "@reboot", "@every 1d", "@every 1 hour", "TZ=UTC * * * * *"];
    for text in fields.into_iter().chain(extensions) {
        assert!(text.parse::<Schedule>().is_err(), "{text}");
    }
    for zone in ["", "Local", "europe/paris", "../etc/passwd"] {
        assert!(time_zone(zone).is_err(), "{zone}");
    }
}
