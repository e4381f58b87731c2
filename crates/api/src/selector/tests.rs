use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[test]
fn label_selectors_match() {
    let labels: Labels = [("app", "web"), ("size", "3"), ("empty", "")].into_iter().collect();
    for (text, matches) in [
        ("", true),
        ("app=web", true),
        (" app == web , size ", true),
        ("app=db", false),
        ("app!=db,tier!=x", true),
        ("app in (db, web)", true),
        ("app notin (db,web)", false),
        ("tier notin (a)", true),
        ("!tier", true),
        ("!app", false),
        ("empty=", true),
        ("empty in ()", true),
        ("tier=", false),
        ("size>2,size<4", true),
        ("app>2", false),
        ("app in (db,web),app in (web,x)", true),
        ("app=web,app=db", false),
        ("tier,!tier", false),
        ("size>1,size>3", false),
        ("size<9,size<3", false),
        ("a!=x,b!=x,c!=x,app,size", true),
        ("a!=x,b!=x,c!=x,app,tier", false),
    ] {
        let selector: Selector = text.parse().unwrap();
        assert_eq!([selector.matches(&labels), selector.merged().matches(&labels)], [matches; 2], "{text}");
    }
}

#[test]
fn malformed_label_selectors_are_refused() {
    for text in ["=a", "a=b,", "a b", "a in b", "a in (b", "a=b=c", "!a=b", "a>b", "a=-", "a/b/c", "a=(b)"] {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}

#[test]
fn field_selectors_match() {
    let value_of = |field: &str| if field == "name" { "a,b" } else { "" };
    for (text, matches) in [("", true), (r"name=a\,b", true), ("name==a", false), ("name!=a,node=", true)] {
        assert_eq!(text.parse::<FieldSelector>().unwrap().matches(value_of), matches, "{text}");
    }
    for text in ["name", "a=b=c", r"a=\b", r"a=\"] {
        assert!(text.parse::<FieldSelector>().is_err(), "{text}");
    }
}

#[test]
fn an_overlong_selector_is_refused_with_the_limit() {
    let text = "a=b,".repeat(MAX_BYTES);
    for error in [text.parse::<Selector>().unwrap_err(), text.parse::<FieldSelector>().unwrap_err()] {
        assert!(error.to_string().ends_with("the limit is 16384"));
    }
}

fn requirement() -> impl Strategy<Value = Requirement> {
    let values = || prop::collection::btree_set("([a-c][._-]?[0-2])?".prop_map(SmolStr::from), 1..4);
    let test = prop_oneof![
        values().prop_map(Test::In),
        values().prop_map(Test::NotIn),
        Just(Test::Exists),
        Just(Test::DoesNotExist),
        (0..9_i64).prop_map(Test::GreaterThan),
        (0..9_i64).prop_map(Test::LessThan),
    ];
    ("(a\\.io/)?(in|notin|[a-c])", test).prop_map(|(key, test)| Requirement { key: key.into(), test })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn label_selectors_survive_printing(requirements in prop::collection::vec(requirement(), 0..4)) {
        let selector = Selector(requirements);
        prop_assert_eq!(selector.to_string().parse(), Ok(selector));
    }

    #[test]
    fn merging_changes_no_match(
        requirements in prop::collection::vec(requirement(), 0..4),
        labels in prop::collection::vec(("(in|notin|[a-c])", "([a-c][0-2])?|[0-9]"), 0..4),
    ) {
        let (selector, labels) = (Selector(requirements), labels.into_iter().collect());
        prop_assert_eq!(selector.merged().matches(&labels), selector.matches(&labels));
    }

    #[test]
    fn merging_field_terms_changes_no_match(text in "(f!?=[ab]?,){0,4}", value in "[ab]?") {
        let selector: FieldSelector = text.parse().unwrap();
        let merged = selector.merged().values().all(|constraint| constraint.admits(&value));
        prop_assert_eq!(merged, selector.matches(|_| value.as_str()));
    }

    #[test]
    fn any_value_survives_in_a_field_selector(value in "[a,=!\\\\ é]{0,8}") {
        let selector = FieldSelector::equal("metadata.name", &value);
        prop_assert_eq!(selector.to_string().parse(), Ok(selector));
    }
}
