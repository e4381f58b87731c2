use std::panic::{AssertUnwindSafe, catch_unwind};

use flyball_api::{
    Meta, Selector,
    kinds::{ConfigMap, Node, Pod, PodView, Secret, ServiceAccount},
};
use serde_json::json;

use super::*;
use crate::{Context, Index, Plan, Watches};

type Read = fn(&Snapshot, &ObjectKey);

/// Plans ServiceAccounts and Pods, has the metadata of Secrets, and reads in its plan or in its handler.
#[derive(Clone, Copy)]
enum Reader {
    InPlan(Read),
    InHandler(Read),
}

impl Controller for Reader {
    const NAME: &str = "reader";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Pod>();
        watches.on_metadata::<Secret>(|_, _, _| {});
        watches.on::<ServiceAccount>(|this, change, trigger| match this {
            Self::InPlan(_) => trigger.queue(change.latest().metadata.key()),
            Self::InHandler(read) => read(trigger.cluster, &change.latest().metadata.key()),
        });
    }

    fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
        if let Self::InPlan(read) = self {
            read(cx.cluster, key);
        }
        Plan::idle()
    }
}

/// Watches what the reader does not, as another controller of the same program may.
#[derive(Clone)]
struct OtherController;

impl Controller for OtherController {
    const NAME: &str = "neighbour";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.reads::<ConfigMap>();
        watches.reads::<Secret>();
        watches.reads_any();
    }

    fn plan(&mut self, _: &ObjectKey, _: &Context) -> Plan {
        Plan::idle()
    }
}

fn panic_message(reader: Reader) -> Option<String> {
    let run = || {
        let mut sandbox = Sandbox::new(reader).and(OtherController);
        sandbox.put::<ServiceAccount>("robot", json!({}));
        sandbox.settle();
    };
    catch_unwind(AssertUnwindSafe(run)).err().map(|panic| *panic.downcast().unwrap())
}

#[test]
fn every_read_of_what_was_not_declared_fails_the_test() {
    static BY_NOTHING: Index<ConfigMap> = Index(|_| Vec::new());
    let (unwatched, partial, every) =
        ("are not watched", "only as metadata or as another type", "reads_any()");
    let reads: [(Read, &str); 19] = [
        (|it, key| _ = it.get::<ConfigMap>(key), "`watches.reads::<ConfigMap>()`"),
        (|it, _| _ = it.all::<ConfigMap>(), unwatched),
        (|it, _| _ = it.in_namespace::<ConfigMap>("default"), unwatched),
        (|it, _| _ = it.controlled::<ConfigMap>(&Meta::default()), unwatched),
        (|it, _| _ = it.controller_of::<ConfigMap>(&Meta::default()), unwatched),
        (|it, _| _ = it.orphans::<ConfigMap>("default", &Selector::default()), unwatched),
        (|it, _| _ = it.matching::<ConfigMap>("default", &Selector::default()), unwatched),
        (|it, _| _ = it.indexed(&BY_NOTHING, ""), unwatched),
        (|it, _| _ = it.has_indexed(&BY_NOTHING, ""), unwatched),
        (|it, key| _ = it.metadata::<Node>(key), unwatched),
        (|it, _| _ = it.all_metadata::<Node>(), unwatched),
        (|it, key| _ = it.get::<Secret>(key), partial),
        (|it, key| _ = it.get::<PodView>(key), partial),
        (|it, _| _ = it.pods_on("n1"), partial),
        (|it, _| _ = it.served(), every),
        (|it, _| _ = it.resource(&Node::resource().id), every),
        (|it, _| _ = it.contents("default"), every),
        (|it, _| _ = it.dependents(&"u".into()), every),
        (|it, _| _ = it.has_dependents(&"u".into()), every),
    ];
    for (number, (read, expected)) in reads.into_iter().enumerate() {
        for reader in [Reader::InPlan(read), Reader::InHandler(read)] {
            let panic_message = panic_message(reader).unwrap_or_default();
            assert!(panic_message.contains(expected), "read {number}: {panic_message:?}");
        }
    }
}

#[test]
fn what_was_declared_can_be_read() {
    let read: Read = |it, key| {
        assert!(it.get::<ServiceAccount>(key).is_some() && it.metadata::<ServiceAccount>(key).is_some());
        assert!(it.get::<Pod>(key).is_none() && it.metadata::<Secret>(key).is_none());
    };
    assert_eq!([Reader::InPlan(read), Reader::InHandler(read)].map(panic_message), [None, None]);
}

#[test]
fn an_update_through_a_view_keeps_the_fields_that_it_lacks() {
    #[derive(Clone)]
    struct Opener;

    impl Controller for Opener {
        const NAME: &str = "opener";
        type Key = ObjectKey;

        fn watches(watches: &mut Watches<Self>) {
            watches.plans::<PodView>();
        }

        fn plan(&mut self, key: &ObjectKey, cx: &Context) -> Plan {
            let open = |pod: &mut PodView| pod.spec.containers[1].ports[0].host_port = Some(8080);
            Plan::idle().with(Write::update(cx.cluster.get(key).unwrap(), open), "closed")
        }
    }

    let pod = |port: Value| {
        let containers =
            json!([{"name": "a", "image": "one"}, {"name": "b", "image": "two", "ports": [port]}]);
        json!({"spec": {"containers": containers}})
    };
    let mut sandbox = Sandbox::new(Opener);
    sandbox.put::<PodView>("web", pod(json!({"containerPort": 80})));
    sandbox.converge();
    let expected: Pod = decode(&pod(json!({"containerPort": 80, "hostPort": 8080})));
    assert_eq!(sandbox.get::<Pod>("web").spec, expected.spec);
}
