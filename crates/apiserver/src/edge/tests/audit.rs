use std::convert::Infallible;

use axum::body::Body;
use expect_test::expect;
use flyball_api::{ApiError, proto};
use futures::{FutureExt, future::join_all, stream};
use serde_json::{Value, json};

use super::{AuditFile, CONFIGMAPS, Cluster, PODS, SECRETS, named};
use crate::{
    Selection,
    edge::{
        audit::AuditEntry,
        request::{RequestTarget, Verb},
    },
    json::text,
};

fn summary(event: &Value) -> String {
    let fields = [
        "stage",
        "verb",
        "objectRef/name",
        "responseStatus/code",
        "user/username",
        "impersonatedUser/username",
    ];
    let shown = fields.map(|path| event.pointer(&format!("/{path}")).map_or("-".into(), Value::to_string));
    shown.join(" ").replace('"', "") + "\n"
}

#[tokio::test]
async fn an_event_says_who_did_what_and_how_it_ended() {
    let audit = AuditFile::new();
    let cluster = Cluster::start_with(audit.config()).await;
    let admin = &cluster.admin;
    let created =
        admin.with("user-agent", "tool/1").post(&format!("{CONFIGMAPS}?fieldManager=me"), named("one")).await;
    let mut event = audit.events().remove(0);
    assert_eq!(event["auditID"], created.headers["audit-id"].to_str().unwrap());
    for time in ["requestReceivedTimestamp", "stageTimestamp"] {
        assert_eq!(text(&event[time]).len(), "2025-01-01T00:00:00.000000Z".len());
    }
    event.as_object_mut().unwrap().retain(|key, _| key != "auditID" && !key.ends_with("Timestamp"));
    let wanted = json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Event", "level": "Metadata", "stage": "ResponseComplete",
        "requestURI": format!("{CONFIGMAPS}?fieldManager=me"), "verb": "create", "userAgent": "tool/1",
        "user": {"username": "admin", "groups": ["system:masters", "system:authenticated"]},
        "objectRef": {"resource": "configmaps", "apiVersion": "v1", "namespace": "default", "name": "one"},
        "responseStatus": {"metadata": {}, "code": 201},
        "annotations": {"authorization.k8s.io/decision": "allow"},
    });
    assert_eq!(event, wanted);

    let url = format!("{CONFIGMAPS}/one");
    cluster.anonymous().get(&url).await;
    admin.with("impersonate-user", "ada").get(&url).await;
    cluster.user("ada", &[]).with("impersonate-user", "admin").delete(&url).await;
    let _watch = admin.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    let stalled = Body::from_stream(stream::pending::<Result<String, Infallible>>());
    assert!(admin.open("PUT", &url, stalled).now_or_never().is_none());
    let client = admin.grpc().batching();
    let delete = |name: &str| {
        let (resource, namespace) = ("configmaps".into(), "default".into());
        let target = Some(proto::Target { resource, namespace, name: name.into(), ..Default::default() });
        client.delete(proto::DeleteRequest { target, ..Default::default() })
    };
    join_all(["absent", "one"].map(delete)).await;
    expect![[r#"
        ResponseComplete get one 401 - -
        ResponseComplete get one 403 admin ada
        ResponseComplete delete one 403 ada admin
        ResponseStarted watch - 200 admin -
        ResponseComplete update one 499 admin -
        ResponseComplete post - 200 admin -
        ResponseComplete delete absent 404 admin -
        ResponseComplete delete one 200 admin -
    "#]]
    .assert_eq(&audit.events()[1..].iter().map(summary).collect::<String>());
}

#[tokio::test]
async fn no_event_quotes_a_secret_or_a_credential() {
    const SECRET: &str = "hunter22";
    let audit = AuditFile::new();
    let cluster = Cluster::start_with(audit.config()).await;
    let admin = &cluster.admin;
    admin.create(SECRETS, json!({"metadata": {"name": "a"}, "stringData": {"password": SECRET}})).await;
    let quoting =
        admin.post(SECRETS, json!({"metadata": {"name": "b", "labels": {"a": format!("{SECRET}!")}}})).await;
    assert!(quoting.text.contains(SECRET));
    admin.get(&format!("{SECRETS}/a?access_token={SECRET}&{SECRET}")).await;
    admin.get(&format!("{PODS}/a/exec?command=login&command={SECRET}&stdout=1")).await;
    cluster
        .bearer(SECRET)
        .with("cookie", SECRET)
        .get(&format!("https://ada:{SECRET}@localhost{SECRETS}"))
        .await;
    let events = audit.events();
    assert_eq!(events[3]["requestURI"], format!("{PODS}/a/exec?stdout=1"));
    let log = Value::from(events).to_string();
    assert!(
        log.matches("auditID").count() == 5 && !log.contains(SECRET) && !log.contains("aHVudGVy"),
        "{log}"
    );
}

#[tokio::test]
async fn an_event_carries_the_annotations_of_admission() {
    let audit = AuditFile::new();
    let cluster = Cluster::start_with(audit.config()).await;
    let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/audit": "baseline"}}});
    cluster.admin.merge("/api/v1/namespaces/default", labels).await;
    cluster.add_pod("one", "a", json!({"hostPID": true})).await;
    let annotations = &audit.events()[1]["annotations"];
    assert!(
        text(&annotations["pod-security.kubernetes.io/audit-violations"]).contains("hostPID"),
        "{annotations}"
    );
}

#[test]
fn the_resources_of_a_watch_are_cut_only_if_it_is_refused() {
    let (audit, head) = (AuditFile::new(), http::Request::new(()).into_parts().0);
    let mut names: Vec<_> = (0..100).map(|number| format!("things{number}.example.com")).collect();
    names.push("secrets".into());
    let target = RequestTarget::Collections(names.iter().map(|name| Selection::all(name.as_str())).collect());
    for outcome in [Ok(200), Err(&ApiError::bad_request("no"))] {
        let mut entry = AuditEntry::begin(Some(&audit.log), &head);
        entry.set_request(&Verb::Watch, &target);
        entry.finish(outcome);
    }
    let (events, all) = (audit.events(), names.join(","));
    let logged = [0, 1].map(|index| text(&events[index]["annotations"]["flyball/resources"]));
    assert_eq!(logged, [&all[..], &all[..1024]]);
}

#[tokio::test]
async fn an_event_has_what_admission_policies_note() {
    let audit = AuditFile::new();
    let cluster = Cluster::start_with(audit.config()).await;
    let rule =
        json!({"operations": ["*"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "true"}, {"expression": "false", "message": "no"}],
        "auditAnnotations": [
            {"key": "name", "valueExpression": "string(object.metadata.name)"},
            {"key": "nothing", "valueExpression": "null"},
            {"key": "decision", "valueExpression": "'forged'"},
        ],
    });
    let name = "authorization.k8s.io";
    let binding = json!({"policyName": name, "validationActions": ["Deny", "Audit"]});
    for (plural, spec) in [("policies", policy), ("policybindings", binding)] {
        let url = format!("/apis/admissionregistration.k8s.io/v1/validatingadmission{plural}");
        cluster.admin.create(&url, json!({"metadata": {"name": name}, "spec": spec})).await;
    }
    assert_eq!(cluster.admin.post(CONFIGMAPS, named("one")).await.code, 422);

    let mut annotations = audit.events().pop().unwrap()["annotations"].take();
    let failures =
        annotations.as_object_mut().unwrap().remove("validation.policy.admission.k8s.io/validation_failure");
    let failure = json!({
        "message": "no", "policy": name, "binding": name, "expressionIndex": 1, "validationActions": ["Deny", "Audit"],
    });
    assert_eq!(serde_json::from_str::<Value>(text(&failures.unwrap())).unwrap(), json!([failure]));
    assert_eq!(
        annotations,
        json!({"authorization.k8s.io/decision": "allow", "authorization.k8s.io/name": "one"})
    );
}
