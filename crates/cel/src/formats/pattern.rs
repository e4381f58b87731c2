//! Regular expressions in Go's dialect, which CRDs and CEL use.

use std::collections::HashMap;
use std::sync::Arc;

use regex_automata::meta::Regex;

const MAX_BYTES: usize = 4 << 20;
const MAX_TOTAL_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Pattern(Arc<(String, Regex)>);

/// The patterns of one CRD or policy, each compiled once.
#[derive(Default)]
pub struct Patterns {
    compiled: HashMap<String, Result<Pattern, String>>,
    bytes: usize,
}

impl Patterns {
    pub fn compile(&mut self, source: &str) -> Result<Pattern, String> {
        if !self.compiled.contains_key(source) {
            if self.bytes > MAX_TOTAL_BYTES {
                return Err(format!(
                    "the regular expressions take more than {MAX_TOTAL_BYTES} bytes together"
                ));
            }
            let pattern = Pattern::new(source);
            self.bytes += pattern.as_ref().map_or(MAX_BYTES, |pattern| pattern.0.1.memory_usage());
            self.compiled.insert(source.to_owned(), pattern);
        }
        self.compiled[source].clone()
    }
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self, String> {
        let syntax = regex_automata::util::syntax::Config::new().octal(true);
        let config = Regex::config().nfa_size_limit(Some(MAX_BYTES)).onepass(false);
        match Regex::builder().syntax(syntax).configure(config).build(&translate(source)) {
            Ok(regex) => Ok(Self(Arc::new((source.to_owned(), regex)))),
            Err(error) => {
                let cause =
                    error.syntax_error().map_or_else(|| "it is too large".to_owned(), ToString::to_string);
                Err(format!(
                    "must be a valid regular expression: {}",
                    cause.lines().last().unwrap_or_default()
                ))
            }
        }
    }

    pub fn source(&self) -> &str {
        &self.0.0
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.0.1.is_match(text)
    }

    pub fn find_all<'t>(&self, text: &'t str) -> impl Iterator<Item = &'t str> {
        self.0.1.find_iter(text).map(move |found| &text[found.range()])
    }

    /// The cost of searching a text, as a multiple of the cost of reading it. It follows the size of
    /// the automaton, since a short pattern such as `(a{99}){99}` makes a large one.
    pub fn weight(&self) -> usize {
        1 + self.0.1.memory_usage() / 1024
    }
}

/// Go keeps `\d`, `\w`, `\s` and `\b` to ASCII, has `\Q…\E`, has no operators inside a class, and
/// takes a brace that opens no count for itself.
fn translate(source: &str) -> String {
    let (mut out, mut rest) = (String::new(), source);
    while let Some(next) = rest.chars().next() {
        rest = &rest[next.len_utf8()..];
        match next {
            '\\' => rest = escape(rest, &mut out),
            '[' => rest = class(rest, &mut out),
            '(' => rest = group(rest, &mut out),
            '{' if !opens_count(rest) => out.push_str(r"\{"),
            other => out.push(other),
        }
    }
    out
}

/// Drops a group's name, which Go lets start with a digit and repeat. Returns the rest.
fn group<'a>(source: &'a str, out: &mut String) -> &'a str {
    out.push('(');
    let Some(named) = source.strip_prefix("?P<").or_else(|| source.strip_prefix("?<")) else { return source };
    let after = named.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    after.strip_prefix('>').filter(|_| after.len() < named.len()).unwrap_or(source)
}

/// A count has no leading zero.
fn opens_count(rest: &str) -> bool {
    fn after_number(text: &str) -> Option<&str> {
        let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = text.len() - rest.len();
        (digits == 1 || digits > 1 && !text.starts_with('0')).then_some(rest)
    }
    let Some(rest) = after_number(rest) else { return false };
    rest.strip_prefix(',').map_or(rest, |rest| after_number(rest).unwrap_or(rest)).starts_with('}')
}

/// Translates what follows a backslash, and returns the rest.
fn escape<'a>(source: &'a str, out: &mut String) -> &'a str {
    let mut chars = source.chars();
    let (next, rest) = (chars.next(), chars.as_str());
    match next {
        Some('d') => out.push_str("[0-9]"),
        Some('D') => out.push_str("[^0-9]"),
        Some('w') => out.push_str("[[:word:]]"),
        Some('W') => out.push_str("[[:^word:]]"),
        Some('s') => out.push_str(r"[\t\n\f\r ]"),
        Some('S') => out.push_str(r"[^\t\n\f\r ]"),
        Some('b') => out.push_str(r"(?-u:\b)"),
        Some('B') => out.push_str(r"(?-u:\B)"),
        Some('Q') => {
            let (quoted, rest) = rest.split_once(r"\E").unwrap_or((rest, ""));
            quoted.chars().for_each(|c| literal(c, out));
            return rest;
        }
        Some(class @ ('p' | 'P')) if rest.starts_with("{^") => {
            let (name, rest) = rest[2..].split_at(rest.find('}').map_or(0, |end| end - 1));
            out.extend([if class == 'p' { r"\P{" } else { r"\p{" }, name]);
            return rest;
        }
        Some('p' | 'P' | 'x') if rest.starts_with('{') => {
            let (whole, rest) = source.split_at(source.find('}').map_or(source.len(), |end| end + 1));
            out.extend(["\\", whole]);
            return rest;
        }
        Some(other) if other.is_ascii_punctuation() => literal(other, out),
        other => out.extend(std::iter::once('\\').chain(other)),
    }
    rest
}

/// Translates what follows the bracket that opens a class, and returns the rest.
fn class<'a>(source: &'a str, out: &mut String) -> &'a str {
    let mut rest = source.strip_prefix('^').unwrap_or(source);
    out.push_str(if rest.len() < source.len() { "[^" } else { "[" });
    let (mut is_first, mut can_start_range, mut in_range) = (true, false, false);
    while let Some(next) = rest.chars().next() {
        let (here, after) = (rest, &rest[next.len_utf8()..]);
        let named = after
            .strip_prefix(':')
            .map(|name| name.trim_start_matches(|c: char| c.is_ascii_lowercase() || c == '^'));
        rest = after;
        let is_one_character = match (next, named.and_then(|end| end.strip_prefix(":]"))) {
            (']', _) if !is_first => {
                out.push(']');
                break;
            }
            ('-', _) if can_start_range && !rest.starts_with(']') => {
                out.push('-');
                (can_start_range, in_range) = (false, true);
                continue;
            }
            ('[', Some(end)) => {
                out.push_str(&here[..here.len() - end.len()]);
                rest = end;
                false
            }
            ('\\', _) => {
                rest = escape(after, out);
                !after.starts_with(['d', 'D', 'w', 'W', 's', 'S', 'p', 'P'])
            }
            (other, _) => {
                literal(other, out);
                true
            }
        };
        (is_first, can_start_range, in_range) = (false, is_one_character && !in_range, false);
    }
    rest
}

fn literal(c: char, out: &mut String) {
    // Escaped, these two would mean the edges of a word.
    let needs_escape = c.is_ascii_punctuation() && c != '<' && c != '>';
    out.extend(needs_escape.then_some('\\').into_iter().chain([c]));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_mean_in_go() {
        for (source, matching, other) in [
            (r"^\d\w\s$", "1_ ", "١é "),
            (r"^[\w-.]+$", "a-.", "a,"),
            (r"^[a-c-e]+$", "b-e", "d"),
            (r"^[+--]$", ",", "."),
            (r"^[[a&&b~~]+$", "[&~a", "c"),
            (r"^[]a]$", "]", "b"),
            (r"^[^[:alpha:]\d]$", "-", "5"),
            (r"^{{a{2}}}b{,2}$", "{{aa}}b{,2}", "{{aa}}b"),
            (r"^\Qa.b\E\<\/$", "a.b</", "axb</"),
            (r"^\p{Greek}\x{41}\b", "αA", "aA"),
            (r"^\p{^Greek}\P{^Greek}$", "aα", "αa"),
            (r"^(?P<1>a)(?<n>b)(?P<n>c){01}$", "abc{01}", "abc"),
            (r"(?i)^\w{1,1000}$", "Ab", ""),
        ] {
            let pattern = Pattern::new(source).unwrap();
            assert!(pattern.is_match(matching) && !pattern.is_match(other), "{source}");
        }
    }

    #[test]
    fn the_patterns_of_a_definition_share_a_limit() {
        let mut patterns = Patterns { bytes: MAX_TOTAL_BYTES, ..Patterns::default() };
        assert!(patterns.compile("a+b+").is_ok());
        assert!(patterns.compile("b+c+").is_err_and(|why| why.ends_with("bytes together")));
        assert!(patterns.compile("a+b+").is_ok());
    }

    #[test]
    fn invalid_and_huge_patterns_are_refused() {
        for source in ["(", "[a", "a\\", "(?=a)", "[z-a]", "((a{999}){999}){999}"] {
            assert!(Pattern::new(source).is_err(), "{source}");
        }
    }
}
