//! What the words in a status mean, as far as operators agree on them.

/// A condition that ends in one of these should be true.
const REQUIRED: [&str; 14] = [
    "accepted",
    "available",
    "established",
    "healthy",
    "programmed",
    "ready",
    "reconciled",
    "refs",
    "resolved",
    "succeeded",
    "success",
    "successful",
    "synced",
    "valid",
];
/// Signs of health. A condition that ends in one of these may well be false, as `Active` is once the work is done.
const POSITIVE: [&str; 12] = [
    "active",
    "bound",
    "complete",
    "completed",
    "connected",
    "deployed",
    "done",
    "green",
    "installed",
    "ok",
    "online",
    "provisioned",
];
const BAD: [&str; 33] = [
    "broken",
    "conflicted",
    "crash",
    "crashed",
    "degraded",
    "denied",
    "disconnected",
    "down",
    "error",
    "errored",
    "errors",
    "exceeded",
    "failed",
    "failing",
    "failure",
    "invalid",
    "lost",
    "missing",
    "offline",
    "pressure",
    "red",
    "rejected",
    "stalled",
    "stuck",
    "timeout",
    "unable",
    "unavailable",
    "unhealthy",
    "unreachable",
    "unready",
    "unrecoverable",
    "unschedulable",
    "yellow",
];
const UNDER_WAY: [&str; 14] = [
    "applying",
    "creating",
    "deploying",
    "initializing",
    "installing",
    "pending",
    "progressing",
    "provisioning",
    "reconciling",
    "restarting",
    "starting",
    "updating",
    "upgrading",
    "waiting",
];
/// Neither health nor a fault, but enough to put any sign of health in doubt.
const DOUBTFUL: [&str; 6] = ["inactive", "paused", "stopped", "suspended", "terminated", "unknown"];
const FILLER: [&str; 2] = ["state", "status"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    Required,
    Positive,
    /// Says that the object has started, and not that it works: a pod in a crash loop is `Running` too.
    Running,
    UnderWay,
    Bad,
}

/// Of the type of a condition, which its last word decides.
pub fn of_type(type_: &str) -> Option<Meaning> {
    match words(type_).as_slice() {
        // These offer a new version.
        [.., offer, last]
            if last == "available" && matches!(offer.as_str(), "update" | "updates" | "upgrade") =>
        {
            None
        }
        [non, ..] if non == "non" => Some(Meaning::Bad),
        words => ending(words),
    }
}

/// Of a phase, a state or a reason, such as `CreateFailed` or `Cluster in healthy state`.
pub fn of_phrase(phrase: &str) -> Option<Meaning> {
    let mut words = words(phrase);
    words.retain(|word| !FILLER.contains(&word.as_str()));
    let is_said = |meaning| (1..=words.len()).any(|end| ending(&words[..end]) == Some(meaning));
    [Meaning::Bad, Meaning::UnderWay].into_iter().find(|meaning| is_said(*meaning)).or_else(|| ending(&words))
}

pub fn is_doubtful(phrase: &str) -> bool {
    DOUBTFUL.iter().any(|word| word.eq_ignore_ascii_case(phrase))
}

fn ending(words: &[String]) -> Option<Meaning> {
    let (last, before) = words.split_last()?;
    if last == "sync" && before.ends_with(&["out".into(), "of".into()]) {
        return Some(Meaning::Bad);
    }
    let lists = [
        (&REQUIRED[..], Meaning::Required),
        (&POSITIVE, Meaning::Positive),
        (&["running"], Meaning::Running),
        (&UNDER_WAY, Meaning::UnderWay),
        (&BAD, Meaning::Bad),
    ];
    let (_, meaning) = lists.into_iter().find(|(list, _)| list.contains(&last.as_str()))?;
    let qualifier = before.iter().map(String::as_str).rfind(|word| !matches!(*word, "yet" | "fully"));
    match (qualifier, meaning) {
        (
            Some("not" | "no" | "never" | "partial" | "partially"),
            Meaning::Required | Meaning::Positive | Meaning::Running,
        ) => Some(Meaning::Bad),
        (Some("not" | "no" | "never"), Meaning::UnderWay | Meaning::Bad) => None,
        _ => Some(meaning),
    }
}

/// In lower case, from `NotReady`, `NOT_READY`, `DNSReady` or `not ready`.
fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    for part in text.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|part| !part.is_empty()) {
        let letters = part.as_bytes();
        let begins_word = |&at: &usize| {
            let ends_capitals = letters.get(at + 1).is_some_and(u8::is_ascii_lowercase);
            letters[at].is_ascii_uppercase() && (ends_capitals || !letters[at - 1].is_ascii_uppercase())
        };
        let mut start = 0;
        for end in (1..part.len()).filter(begins_word).chain([part.len()]) {
            words.push(part[start..end].to_ascii_lowercase());
            start = end;
        }
    }
    words
}
