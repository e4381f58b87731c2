use futures::StreamExt;
use serde_json::{Value, json};

use super::{CONFIGMAPS, Cluster, PODS, named};
use crate::json::{items, text};

const TABLE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";

#[tokio::test]
async fn an_object_is_written_in_any_format_and_removed() {
    let Cluster { admin, server: _server, .. } = Cluster::start().await;
    let url = format!("{CONFIGMAPS}/one");
    let yaml = admin.with("content-type", "application/yaml; charset=utf-8").with("user-agent", "tool/1.0");
    let created = yaml.send("POST", CONFIGMAPS, "metadata: {name: one}\ndata: {a: 'yes'}\ncolour: red").await;
    assert_eq!(
        (created.code, &created.json["metadata"]["managedFields"][0]["manager"]),
        (201, &json!("tool"))
    );
    assert_eq!(created.headers["warning"], r#"299 - "unknown field \"colour\"""#);

    let as_yaml = admin.with("accept", "application/json;q=0.5, application/yaml").get(&url).await;
    assert_eq!(as_yaml.headers["content-type"], "application/yaml");
    assert_eq!(flyball_api::document::read_yaml(as_yaml.text.as_bytes()).unwrap().value, created.json);

    let apply = admin.with("content-type", "application/apply-patch+yaml");
    let config = "{apiVersion: v1, kind: ConfigMap, metadata: {name: one}, data: {a: b}}";
    assert_eq!(apply.send("PATCH", &format!("{url}?fieldManager=me"), config).await.code, 409);
    assert_eq!(apply.send("PATCH", &format!("{url}?fieldManager=me&force=true"), config).await.code, 200);

    assert_eq!(admin.send("DELETE", &format!("{url}?dryRun=All"), "{}").await.code, 200);
    let removed = admin.delete(&url).await.json;
    assert_eq!(
        (&removed["status"], &removed["details"]["uid"]),
        (&json!("Success"), &created.json["metadata"]["uid"])
    );
    assert_eq!(admin.get(&url).await.code, 404);
}

#[tokio::test]
async fn the_answer_to_head_has_the_length_of_a_get_and_no_body() {
    let Cluster { admin, server: _server, .. } = Cluster::start().await;
    for path in ["/version", "/api", CONFIGMAPS] {
        let (head, length) = (admin.send("HEAD", path, ()).await, admin.get(path).await.text.len());
        assert_eq!((head.code, head.text.as_str()), (200, ""), "{path}");
        assert_eq!(head.headers["content-length"], length.to_string(), "{path}");
    }
}

#[tokio::test]
async fn unusable_requests_are_told_why() {
    let cluster = Cluster::start().await;
    for (request, code) in [
        ("GET /api/v1/nothings", 404),
        ("GET /apis/apps/v9/deployments", 404),
        ("GET /apis/nothing.io/v1", 404),
        ("GET /api/v1/namespaces/default/nodes", 404),
        ("GET /api/v1/pods/one", 404),
        ("POST /api/v1/pods", 405),
        ("POST /apis", 405),
        ("GET /apis/authentication.k8s.io/v1/tokenreviews", 405),
        ("GET /api/v1/pods?limit=many", 400),
        ("GET /api/v1/pods?labelSelector==x", 400),
        ("GET /api/v1/pods?resourceVersion=x", 400),
        ("GET /api/v1/pods?resourceVersionMatch=Exact", 422),
        ("GET /api/v1/pods?resourceVersion=0&resourceVersionMatch=Exact", 422),
        ("GET /api/v1/pods?sendInitialEvents=true", 422),
        ("GET /api/v1/pods?watch&sendInitialEvents=true", 422),
        ("POST /api/v1/nodes?dryRun=Some", 422),
        ("POST /api/v1/nodes?fieldValidation=Loose", 422),
        ("PATCH /api/v1/nodes/one", 415),
    ] {
        let (method, url) = request.split_once(' ').unwrap();
        let reply = cluster.admin.send(method, url, "{}").await;
        assert_eq!((reply.code, &reply.json["kind"]), (code, &json!("Status")), "{request}: {}", reply.text);
    }
    assert_eq!(cluster.admin.send("POST", &format!("{PODS}/one/exec"), ()).await.code, 404);
    assert_eq!(cluster.admin.with("accept", "text/html").get(PODS).await.code, 406);
    assert_eq!(cluster.admin.with("content-type", "text/html").post(PODS, json!({})).await.code, 415);
    let deletion = json!({"propagationPolicy": "Sideways"}).to_string();
    assert_eq!(cluster.admin.send("DELETE", PODS, deletion).await.code, 422);
}

#[tokio::test]
async fn a_list_is_whole_in_every_view_however_many_chunks_it_takes() {
    let Cluster { admin, server: _server, .. } = Cluster::start().await;
    assert_eq!(admin.get(CONFIGMAPS).await.json["items"], json!([]));
    for name in ["a", "b", "c", "d"] {
        admin
            .create(CONFIGMAPS, json!({"metadata": {"name": name}, "data": {"x": "x".repeat(40_000)}}))
            .await;
    }
    let names = |list: &Value, field, path| -> String {
        items(&list[field]).iter().map(|item| text(crate::json::at(item, path))).collect()
    };
    let list = admin.get(CONFIGMAPS).await.json;
    assert_eq!(
        (names(&list, "items", "metadata.name"), &list["kind"]),
        ("abcd".into(), &json!("ConfigMapList"))
    );

    let page = admin.with("accept", TABLE).get(&format!("{CONFIGMAPS}?limit=3")).await.json;
    assert_eq!(names(&page, "rows", "object.metadata.name"), "abc");
    let metadata = admin.with("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
    let query = serde_urlencoded::to_string([("continue", text(&page["metadata"]["continue"]))]).unwrap();
    let rest = metadata.get(&format!("{CONFIGMAPS}?{query}")).await.json;
    assert_eq!(
        (names(&rest, "items", "metadata.name"), &rest["items"][0]["data"]),
        ("d".into(), &Value::Null)
    );
}

#[tokio::test]
async fn a_yaml_or_pretty_list_is_streamed_and_reads_as_the_json_does() {
    let Cluster { admin, server: _server, .. } = Cluster::start().await;
    for count in [0, 8] {
        for index in 0..count {
            let data = json!({"a": "x".repeat(40_000), "y": "- no\n  item\n\n", "z": "---\nlast\n\n"});
            admin.create(CONFIGMAPS, json!({"metadata": {"name": format!("n{index}")}, "data": data})).await;
        }
        for (accept, query) in [("application/yaml", ""), ("application/json", "?pretty=1")] {
            let response =
                admin.with("accept", accept).open("GET", &format!("{CONFIGMAPS}{query}"), ()).await;
            let chunks: Vec<_> = response.into_body().into_data_stream().map(Result::unwrap).collect().await;
            assert!(chunks.iter().all(|chunk| chunk.len() < 100_000));
            let list = flyball_api::document::read_yaml(&chunks.concat()).unwrap().value;
            assert_eq!(list, admin.get(CONFIGMAPS).await.json, "{accept}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_marks_its_initial_events_and_ends_at_its_timeout() {
    let Cluster { admin, server: _server, .. } = Cluster::start().await;
    admin.create(CONFIGMAPS, named("one")).await;
    let query = "watch=1&sendInitialEvents=1&allowWatchBookmarks=1&resourceVersionMatch=NotOlderThan&timeoutSeconds=5";
    let mut plain = admin.watch(&format!("{CONFIGMAPS}?{query}")).await;
    let mut table =
        admin.with("accept", TABLE).watch(&format!("{CONFIGMAPS}?watch=1&timeoutSeconds=5")).await;
    assert_eq!(plain.next().await.unwrap()["type"], "ADDED");
    assert_eq!(
        plain.next().await.unwrap()["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"],
        "true"
    );
    assert_eq!(table.next().await.unwrap()["object"]["rows"][0]["cells"][0], "one");
    admin.delete(&format!("{CONFIGMAPS}/one")).await;
    assert_eq!(plain.next().await.unwrap()["type"], "DELETED");
    assert_eq!(table.map(|event| event["type"].clone()).collect::<Vec<_>>().await, ["DELETED"]);
    drop(admin.watch(&format!("{CONFIGMAPS}?watch=1&timeoutSeconds={}", u64::MAX)).await);
}

#[tokio::test]
async fn both_forms_of_discovery_and_openapi_agree() {
    let Cluster { admin, server: _server, .. } = Cluster::start().await;
    let aggregated =
        admin.with("accept", "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList");
    let index = admin.get("/openapi/v3").await.json;
    for root in ["api", "apis"] {
        let groups = aggregated.get(&format!("/{root}")).await.json;
        assert!(!items(&groups["items"]).is_empty());
        for (group, version) in
            items(&groups["items"]).iter().flat_map(|it| items(&it["versions"]).iter().map(move |v| (it, v)))
        {
            let path = format!("{root}/{}/{}", text(&group["metadata"]["name"]), text(&version["version"]))
                .replace("//", "/");
            let legacy = admin.get(&format!("/{path}")).await.json;
            let count = |resource: &Value| 1 + items(&resource["subresources"]).len();
            assert_eq!(
                items(&legacy["resources"]).len(),
                items(&version["resources"]).iter().map(count).sum::<usize>()
            );
            assert!(index["paths"][&path].is_object(), "{path}");
        }
    }
    let url = text(&index["paths"]["apis/apps/v1"]["serverRelativeURL"]);
    let document = admin.get(url).await;
    assert!(document.json["components"]["schemas"]["io.k8s.api.apps.v1.Deployment"].is_object());
    assert_eq!(
        admin.with("if-none-match", document.headers["etag"].to_str().unwrap()).get(url).await.code,
        304
    );
}

#[tokio::test]
async fn the_older_route_binds_a_pod() {
    let cluster = Cluster::start().await;
    cluster.add_pod("one", "", json!({})).await;
    let binding = json!({"metadata": {"name": "one"}, "target": {"name": "a"}});
    cluster.admin.create("/api/v1/namespaces/default/bindings", binding).await;
    let discovered = cluster.admin.get("/api/v1").await.json;
    assert!(crate::json::items(&discovered["resources"]).iter().any(|it| it["name"] == "bindings"));
    assert_eq!(cluster.admin.get(&format!("{PODS}/one")).await.json["spec"]["nodeName"], "a");
}
