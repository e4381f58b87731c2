//! The meaning of `--controllers`.

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("--controllers: there is no controller named {name:?}; the names are {}", known.join(", "))]
pub struct UnknownController {
    name: String,
    known: Vec<String>,
}

/// A name is selected by itself or by `*`, unless `-name` is there too.
pub fn select<'a, T>(all: &'a [(&str, T)], words: &[String]) -> Result<Vec<&'a T>, UnknownController> {
    let mut names =
        words.iter().filter(|word| *word != "*").map(|word| word.strip_prefix('-').unwrap_or(word));
    if let Some(name) = names.find(|name| all.iter().all(|(known, _)| known != name)) {
        return Err(UnknownController {
            name: name.into(),
            known: all.iter().map(|(name, _)| name.to_string()).collect(),
        });
    }
    let has = |word: &str| words.iter().any(|given| given == word);
    let selected = all.iter().filter(|(name, _)| (has("*") || has(name)) && !has(&format!("-{name}")));
    Ok(selected.map(|(_, controller)| controller).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(list: &str) -> Result<String, String> {
        let words: Vec<_> = list.split(',').map(String::from).collect();
        let selected = select(&[("a", 'a'), ("b", 'b'), ("c", 'c')], &words);
        selected.map(String::from_iter).map_err(|error| error.to_string())
    }

    #[test]
    fn names_and_exclusions() {
        assert_eq!(["*", "c,a", "*,-b"].map(selected), ["abc", "ac", "ac"].map(|names| Ok(names.into())));
        assert!(selected("*,-d").unwrap_err().ends_with(r#"named "d"; the names are a, b, c"#));
    }
}
