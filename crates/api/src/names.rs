//! The formats of names and labels.

/// The error says what was expected.
pub type FormatResult = Result<(), &'static str>;

/// The characters of generated names and template hashes. Without vowels, or digits that look like them, they
/// spell no word by chance.
pub const GENERATED_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
pub const LABEL_MAX: usize = 63;
pub const SUBDOMAIN_MAX: usize = 253;
/// For the keys and values of all of an object's annotations together.
pub const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// An RFC 1123 label, such as the name of a namespace or a container.
pub fn dns_label(name: &str) -> FormatResult {
    require(name.len() <= LABEL_MAX, "must be no more than 63 characters")?;
    require(
        is_dns_word(name),
        "expected a lowercase RFC 1123 label: a-z, 0-9 and '-', with a letter or digit at each end",
    )
}

/// An RFC 1035 label, such as the name of a Service.
pub fn dns_1035_label(name: &str) -> FormatResult {
    require(name.len() <= LABEL_MAX, "must be no more than 63 characters")?;
    require(
        is_dns_word(name) && name.starts_with(|c: char| c.is_ascii_lowercase()),
        "expected a DNS-1035 label: a-z, 0-9 and '-', with a letter first and a letter or digit last",
    )
}

/// An RFC 1123 subdomain, the name of most objects.
pub fn dns_subdomain(name: &str) -> FormatResult {
    require(name.len() <= SUBDOMAIN_MAX, "must be no more than 253 characters")?;
    require(
        name.split('.').all(is_dns_word),
        "expected a lowercase RFC 1123 subdomain: a-z, 0-9, '-' and '.', with a letter or digit at each end of each part",
    )
}

/// Any name that can stand as one segment of a URL's path.
pub fn path_segment(name: &str) -> FormatResult {
    require(name != "." && name != "..", "may not be '.' or '..'")?;
    require(!name.contains(['/', '%']), "may not contain '/' or '%'")
}

/// `name` or `example.com/name`: the key of a label, an annotation or a taint.
pub fn qualified_name(key: &str) -> FormatResult {
    let name = match key.split_once('/') {
        Some((prefix, name)) => {
            require(
                dns_subdomain(prefix).is_ok(),
                "the part before '/' must be a lowercase RFC 1123 subdomain",
            )?;
            name
        }
        None => key,
    };
    require(name.len() <= LABEL_MAX, "the name part must be no more than 63 characters")?;
    require(
        is_label_word(name),
        "the name part must be made of letters, digits, '-', '_' and '.', with a letter or digit at each end",
    )
}

pub fn label_value(value: &str) -> FormatResult {
    require(value.len() <= LABEL_MAX, "must be no more than 63 characters")?;
    require(
        value.is_empty() || is_label_word(value),
        "a label's value is empty, or letters, digits, '-', '_' and '.' with a letter or digit at each end",
    )
}

/// Checks the start of a name, which may end in a dash since more will follow.
pub fn prefix_of(format: fn(&str) -> FormatResult, prefix: &str) -> FormatResult {
    match prefix.strip_suffix('-') {
        // Kubernetes does not look at the byte before the dash either.
        Some(stem) if !stem.is_empty() => format(&format!("{}a", stem.get(..stem.len() - 1).unwrap_or(stem))),
        _ => format(prefix),
    }
}

fn is_dns_word(word: &str) -> bool {
    is_word(word, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit(), b"-")
}

fn is_label_word(word: &str) -> bool {
    is_word(word, |byte| byte.is_ascii_alphanumeric(), b"-_.")
}

fn is_word(word: &str, anywhere: fn(&u8) -> bool, inside: &[u8]) -> bool {
    let bytes = word.as_bytes();
    bytes.first().is_some_and(anywhere)
        && bytes.last().is_some_and(anywhere)
        && bytes.iter().all(|byte| anywhere(byte) || inside.contains(byte))
}

/// Fails with the `expectation` unless the condition holds.
pub fn require(holds: bool, expectation: &'static str) -> FormatResult {
    if holds { Ok(()) } else { Err(expectation) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_format(check: fn(&str) -> FormatResult, good: &[&str], bad: &[&str]) {
        for name in good {
            assert_eq!(check(name), Ok(()), "{name:?}");
        }
        for name in bad {
            assert!(check(name).is_err(), "{name:?}");
        }
    }

    #[test]
    fn formats() {
        let long = "a".repeat(64);
        assert_format(dns_label, &["a", "0-a", &long[1..]], &["", "A", "a.b", "-a", "a-", "é", &long]);
        assert_format(dns_1035_label, &["a-0"], &["0-a", ""]);
        assert_format(dns_subdomain, &["a.b-c", &long], &["", "a..b", "a.-b", "a_b", &long.repeat(4)]);
        assert_format(path_segment, &["system:node", "..."], &[".", "..", "a/b", "a%2F"]);
        assert_format(qualified_name, &["A_b.c", "a.io/B"], &["", "/a", "a/", "a/b/c", "A.io/b", &long]);
        assert_format(label_value, &["", "v1.2_A"], &["-a", "a b", "a/b", &long]);
    }
}
