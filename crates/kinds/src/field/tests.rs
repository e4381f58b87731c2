use itertools::Itertools;
use serde_json::json;

use super::*;
use crate::{Column, testing::yaml};

fn errors(check: impl Fn(Field)) -> String {
    let pod = yaml(
        "{apiVersion: v1, kind: Pod, spec: {nodeName: null, containers: [{name: a}, {name: a, ports: [{containerPort: 0}],
          resources: {limits: {cpu: '-1'}}}]}}",
    );
    let document = Document::new(&pod);
    check(document.root().get("spec"));
    document.into_errors().iter().join("\n")
}

fn second(spec: Field<'_>) -> Field<'_> {
    spec.get("containers").items().nth(1).unwrap()
}

#[test]
fn errors_carry_their_path() {
    assert_eq!(errors(|spec| _ = spec.get("nodeName").required()), "spec.nodeName: Required value");
    assert_eq!(errors(|spec| _ = spec.at("os.name").required()), "spec.os.name: Required value");
    assert_eq!(
        errors(|spec| _ = spec.get("containers").unique("name")),
        r#"spec.containers[1].name: Duplicate value: "a""#
    );
    assert_eq!(
        errors(|spec| _ = second(spec).at("resources.limits").key("cpu").non_negative()),
        r#"spec.containers[1].resources.limits[cpu]: Invalid value: "-1": must be greater than or equal to 0"#
    );
}

#[test]
fn checks_pass_on_what_is_absent_and_a_chain_fails_once() {
    assert_eq!(errors(|spec| _ = spec.get("nodeName").one_of(&["a"]).forbidden("no")), "");
    assert_eq!(
        errors(|spec| second(spec)
            .get("ports")
            .items()
            .for_each(|port| _ = port.get("containerPort").port().positive())),
        "spec.containers[1].ports[0].containerPort: Invalid value: 0: must be between 1 and 65535, inclusive"
    );
}

#[test]
#[cfg(debug_assertions)]
#[should_panic(expected = r#"no field "imag" in "spec.containers[1]""#)]
fn a_misspelt_field_is_caught() {
    errors(|spec| _ = second(spec).get("imag"));
}

#[test]
fn errors_are_capped() {
    let list = json!(vec![-1; 1000]);
    let document = Document::new(&list);
    document.root().items().for_each(|item| _ = item.non_negative());
    assert_eq!(document.into_errors().iter().count(), FieldErrors::MAX);
}

#[test]
fn spans_get_coarser_as_they_grow() {
    let cases =
        [(-5, "<invalid>"), (119, "119s"), (330, "5m30s"), (600, "10m"), (11_100, "3h5m"), (180_000, "2d2h")];
    for (seconds, expected) in cases {
        assert_eq!(
            Column::elapsed(Timestamp::UNIX_EPOCH, Timestamp::from_second(seconds).unwrap()),
            expected
        );
    }
}
