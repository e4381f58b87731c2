use expect_test::expect;
use itertools::Itertools;
use proptest::prelude::*;
use serde_json::json;

use super::*;

fn value(text: &str) -> Value {
    read_yaml(text.as_bytes()).unwrap().value
}

/// The right-hand sides are what kubectl 1.34 makes of the left.
#[test]
fn scalars_have_the_types_that_kubectl_gives_them() {
    for (texts, expected) in [
        ("0644,0o644,0x1A4,0X1a4,+420,4_20,420.,420.0,4.2e2,!!int '420',!!float 420", json!(420)),
        ("-0b11,-03,-0x3", json!(-3)),
        ("089", json!(89)),
        (".5,+.5,5e-1", json!(0.5)),
        ("1e21", json!(1e21)),
        ("y,Yes,ON,true,!!bool 'yes'", json!(true)),
        ("N,no,Off,FALSE", json!(false)),
        (",~,Null,!!null ''", json!(null)),
        ("'1',\"1\",!!str 1,!custom 1,! 1,!!binary MQ==", json!("1")),
    ] {
        for text in texts.split(',') {
            assert_eq!(value(&format!("a: {text}"))["a"], expected, "{text}");
        }
    }
    for text in "1:30 2001-01-01 yEs nULL 1e400 _1 1e ._5 = << inf -inf 0x --1 +-1 0x+1 1.2.3 0é".split(' ')
    {
        assert_eq!(value(&format!("a: {text}"))["a"], text);
    }
}

/// The right-hand sides are what kubectl 1.34 makes of the left.
#[test]
fn syntax_is_read_as_kubectl_reads_it() {
    for (text, expected) in [
        ("a: [apply, -f, -]", json!(["apply", "-f", "-"])),
        ("a: [-,x, [-], {-: -}]", json!(["-", "x", ["-"], {"-": "-"}])),
        ("a: [echo, error:]", json!(["echo", "error:"])),
        ("a: [b:c, d: e, \"f\":g, ? h]", json!(["b:c", {"d": "e"}, {"f": "g"}, {"h": null}])),
        ("a: {b, c: , ? d : e,}", json!({"b": null, "c": null, "d": "e"})),
        ("a: [\n\tb,\nc\n  d\n]", json!(["b", "c d"])),
        ("a: [#c\n 'b'#c\n]#c", json!(["b"])),
        ("a: b#c #d", json!("b#c")),
        ("a: b\n  - c\n\n  d", json!("b - c\nd")),
        ("a: 'b''c\\ \nd'", json!("b'c\\ d")),
        ("a: \"\\'\\e\\x41\\u00e9\\U0001F600 \\\n   b\"", json!("'\x1bAé😀 b")),
        ("a: |#c\n b\n  \tc\n\n # d\n\n# e", json!("b\n \tc\n\n# d\n")),
        ("a: |+\n b\n\n", json!("b\n\n")),
        ("a: |2-\n   b\n", json!(" b")),
        ("a: >\n\n b\n c\n\n d\n  e\n f", json!("\nb c\nd\n e\nf\n")),
        ("a: |\n  b\u{2028}  c\n", json!("b\u{2028}c\n")),
        ("a:\n- - b\n  - c: d\n    e:\n-\n- f", json!([["b", {"c": "d", "e": null}], null, "f"])),
        ("a:\n  ? b\n  : - c\n  ? d", json!({"b": ["c"], "d": null})),
        ("k: &k b\nm: &m\n  *k: c\na: [*m, {*k: d}]", json!([{"b": "c"}, {"b": "d"}])),
        ("a:\n  &k b: !!str\n    1\n  c: *k", json!({"b": "1", "c": "b"})),
        ("a: b\n---#c\n", json!("b")),
    ] {
        assert_eq!(read_all(text.as_bytes()).unwrap()[0].value["a"], expected, "{text}");
    }
    // Unlike kubectl, an API server does not end the last line.
    assert_eq!(value("a: |\n b")["a"], "b");
}

#[test]
fn yaml_1_2_is_read_where_kubectl_refuses_it() {
    let text = "%YAML 1.2\n---\n-\t[::1, http://a?b, \"\\/\\ud83d\\ude00\", &a.b c, *a.b]";
    assert_eq!(value(text), json!([["::1", "http://a?b", "/😀", "c", "c"]]));
}

#[test]
fn floats_are_read_exactly() {
    for text in ["0.9452706955539223", "0.38120423768821243", "0.21659939713061338"] {
        assert_eq!(read_json(text.as_bytes()).unwrap().value.to_string(), text);
    }
}

#[test]
fn keys_become_text() {
    assert_eq!(
        value("{1: a, yes: b, 1.10: c, 0644: d, '<<': e}"),
        json!({"1": "a", "true": "b", "1.1": "c", "420": "d", "<<": "e"})
    );
}

#[test]
fn merge_keys_apply_in_order_and_are_no_repeats() {
    let text = "base: &base {a: 1, b: 2}\none: {a: 0, <<: *base, b: 3}\ntwo: {<<: [{a: 1}, {a: 2, c: 3}]}";
    let Document { value, repeated, .. } = read_yaml(text.as_bytes()).unwrap();
    assert_eq!((&value["one"], &value["two"]), (&json!({"a": 1, "b": 3}), &json!({"a": 1, "c": 3})));
    assert_eq!(repeated, []);
}

#[test]
fn files_are_read_as_people_save_them() {
    let yaml = "---\n# nothing\n---\na: |\n  x\n--- # next\nb: 2\n...\n---\n";
    let utf16 = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        yaml.into(),
        format!("\u{feff}{}", yaml.replace('\n', "\r\n")).into(),
        yaml.replace("b:", "\u{feff}b:").into(),
        utf16,
        Vec::from("\n\n\n{\"a\":\n\t\"x\\n\"}\n\n{\"b\": 2}\n"),
        Vec::from("\n\n\n{\"a\":\n \"x\\n\"}\n---\n{b: 2}"),
    ] {
        let documents = read_all(&bytes).unwrap().into_iter().map(|it| (it.line, it.value)).collect_vec();
        assert_eq!(documents, [(4, json!({"a": "x\n"})), (7, json!({"b": 2}))]);
    }
    assert_eq!(read_all(b"").unwrap(), []);
}

#[test]
fn repeated_keys_are_reported_and_the_last_wins() {
    let json = read_json(br#"{"a": 0, "a": [0, {"b": 1, "b": 2}]}"#).unwrap();
    assert_eq!(json.value, json!({"a": [0, {"b": 2}]}));
    assert_eq!(json.repeated.iter().join(", "), r#"duplicate field "a[1].b", duplicate field "a""#);
    let mut yaml = read_yaml(b"a: 0\na:\n- 0\n- b: 1\n  b: 2").unwrap();
    let places = yaml.repeated.iter_mut().filter_map(|key| key.in_yaml.take()).collect_vec();
    assert_eq!((yaml, places), (json, vec![(5, "b".into()), (2, "a".into())]));
    assert_eq!(read_yaml("a: 1\n".repeat(500).as_bytes()).unwrap().repeated.len(), MAX_REPEATS_REPORTED);
}

#[test]
fn errors_name_the_line_and_the_cause() {
    let texts: [&[u8]; _] = [
        b"a: 1\nb: c: d",
        b"a:\n\t- b",
        b"a: 1\nb: caf\xe9",
        b"a: *b",
        b"a: &a [*a]",
        b"a: .inf",
        b"a: !!int b",
        b"a: !!binary /w==",
        b"a: 'b\n---",
        b"a: [b,\nc: d",
        b"a: \"\\d\"",
        b"a: \x1b",
        b"a:\n    b: 1\n  c: 2",
        b" a: 1\nb: 2",
        b"a: 1\nb",
        b"a: - b",
        b"a: {<<: 1}",
        b"a: 1\nb: {{ .Values.b }}",
        b"~: 1",
        b"a: 1\n---\nb: 2",
        b"# nothing",
        b"{\"a\": 1,\n\"b\": [}",
        b"$serde_json::private::RawValue: x",
    ];
    expect![[r#"
        line 2: mapping values are not allowed in this context (column 5)
        line 2: a tab cannot indent; use spaces (column 2)
        line 2: the text is not valid UTF-8
        line 1: an alias needs an anchor that ends before it; quote the * if it is text
        line 1: an alias needs an anchor that ends before it; quote the * if it is text
        line 1: .inf is not a finite number; quote it if it is text
        line 1: the value does not fit its tag !!int
        line 1: the bytes of this !!binary value are not UTF-8; leave out the tag in a field that takes base64
        line 1: the quote is never closed (column 4)
        line 1: the bracket is never closed (column 4)
        line 1: unknown escape; write \\ for a backslash (column 6)
        line 1: the character '\u{1b}' must be escaped (column 4)
        line 3: this line is not indented like any entry above it (column 3)
        line 2: expected --- before another document (column 1)
        line 2: expected a key, followed by a colon and a space (column 1)
        line 1: a value cannot start with '-' here; quote it if it is text (column 4)
        line 1: the merge key << takes a map or a list of maps
        line 2: a key cannot be a list or a map; is this a template that was not filled in?
        line 1: a key cannot be null; quote it if it is text
        line 3: expected one document, found a second
        line 1: the document is empty
        line 2: expected value (column 7)
        line 1: the key "$serde_json::private::RawValue" is reserved"#]]
    .assert_eq(&texts.iter().map(|text| read_yaml(text).unwrap_err()).join("\n"));
    expect!["line 2: trailing characters (column 1)"]
        .assert_eq(&read_json(b"{}\n{}").unwrap_err().to_string());
}

#[test]
fn depth_is_limited_even_through_aliases() {
    let nested = |depth, core| format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth));
    for read in [read_json, read_yaml] {
        assert!(read(nested(MAX_DEPTH, "1").as_bytes()).is_ok());
        let refusal = read(nested(MAX_DEPTH + 1, "1").as_bytes()).unwrap_err().to_string();
        assert!(refusal.contains("nested more than 100 levels"), "{refusal}");
        assert!(read(nested(1_000_000, "1").as_bytes()).is_err());
    }
    let stacked = format!("a: &a {}\nb: {}", nested(60, "1"), nested(60, "*a"));
    assert_eq!(read_yaml(stacked.as_bytes()), Err(ErrorKind::TooDeep.at(2)));
}

#[test]
fn aliases_cannot_blow_up() {
    let laughs = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).join("");
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(10_000));
    for text in [format!("a0: &a0 ha\n{laughs}"), wide] {
        assert_eq!(read_yaml(text.as_bytes()).unwrap_err().cause, ErrorKind::TooManyAliases);
    }
}

#[test]
fn nested_merges_count_as_copies() {
    let keys = (0..10_000).map(|key| format!("k{key}")).join(",");
    let merged = |depth| format!("a: {}{{{keys}}}{}", "{<<: ".repeat(depth), "}".repeat(depth));
    assert_eq!(value(&merged(2))["a"].as_object().unwrap().len(), 10_000);
    assert_eq!(read_yaml(merged(90).as_bytes()).unwrap_err().cause, ErrorKind::TooManyAliases);
}

#[test]
fn every_way_to_nest_is_limited() {
    for opening in ["- ", "? ", "{a: ", "[a: ", "[? ", "{", "{<<: ", "&a [", "? - ", "!t ["] {
        let error = read_yaml(format!("---\n{}", opening.repeat(20_000)).as_bytes()).unwrap_err();
        assert!(error.cause == ErrorKind::TooDeep, "{opening}: {error}");
    }
}

/// Has every construct of the dialect, for the mutation test.
const SAMPLE: &str = r#"%YAML 1.1
---
base: &base {a: 1, "b": [x, 'y''z', k: v, ? q], c: !!binary MQ==} # comment
merged:
  <<: [*base, {d: 0x1F}]
  ? long é
  : - - !<tag:yaml.org,2002:str> 1.5
    - &text "\u00e9\ud83d\ude00\x41 \
      more"
list:
- plain text

  over lines
- |+2
    kept

- >-
  folded
   indented
- key: *text
...
"#;
const FRAGMENTS: &[&str] = &[
    "", " ", "\t", "\n", "\r", "\r\n", "\u{85}", "\u{2028}", "\u{feff}", "é", "😀", "- ", "? ", ": ", ":",
    ",", "[", "]", "{", "}", "\"", "'", "\\", "\\u", "#", "|", ">9", "&a ", "*a", "*base", "!", "!!int ",
    "<<: ", "\n---", "\n...", "\n%",
];

#[test]
fn the_sample_is_valid() {
    assert_eq!(value(SAMPLE)["list"][3]["key"], "é😀A more");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 4000, ..Default::default() })]

    #[test]
    fn a_mutated_document_is_read_or_refused_at_one_of_its_lines(
        edits in prop::collection::vec((0..SAMPLE.len(), 0..6_usize, prop::sample::select(FRAGMENTS)), 1..5),
        end in 0..2 * SAMPLE.len(),
    ) {
        let mut text = SAMPLE.to_owned();
        for (start, length, fragment) in edits {
            text.replace_range(text.floor_char_boundary(start)..text.floor_char_boundary(start + length), fragment);
        }
        text.truncate(text.floor_char_boundary(end));
        match read_yaml(text.as_bytes()) {
            Ok(Document { value, .. }) => prop_assert_eq!(read_json(value.to_string().as_bytes()).unwrap().value, value),
            Err(error) => {
                let line_breaks = text.matches(['\n', '\r', '\u{85}', '\u{2028}']).count();
                prop_assert!((1..=line_breaks + 1).contains(&error.line), "{error}");
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn whatever_is_read_survives_a_trip_through_json(text in "([-:?,\\[\\]{}\"'|#!\n é01a.]|: |- |&a |\\*a|<<: ){0,12}") {
        for document in read_all(text.as_bytes()).unwrap_or_default() {
            prop_assert_eq!(read_json(document.value.to_string().as_bytes()).unwrap().value, document.value);
        }
    }
}
