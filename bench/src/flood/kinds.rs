//! The kinds of flood.

use std::{cell::Cell, future::pending};

use anyhow::{Result, bail};
use flyball_api::proto::{
    BatchRequest, BatchedWrite, PatchRequest, WriteOptions, batched_write::Verb, patch_request,
};
use flyball_tests::raw::{Answer, Call, Caller, Connection, Protocol, selection, target};
use futures::future::try_join_all;
use http_body_util::BodyExt;
use serde_json::{Map, Value, json};
use tokio::net::TcpStream;

use crate::objects::{self, NAMESPACE};

/// For the floods that hold things open. With 32 connections, that is about 2,000.
const OPEN_PER_CONNECTION: usize = 64;
const SLOW_BODIES_PER_CONNECTION: usize = 4;
const LARGE_OBJECTS: usize = 32;
const WRITES_PER_BATCH: usize = 256;

pub enum Flood {
    /// Each connection sends these in turn, and reads the answers.
    Repeated(Vec<Call>),
    /// Each connection opens many of these watches and reads them, while the other calls are repeated.
    Watches {
        watches: Vec<Call>,
        changes: Vec<Call>,
    },
    UnreadAnswers(Vec<Call>),
    SlowBodies(Vec<Call>),
    /// They send nothing, and are made again when the server closes them.
    IdleConnections,
    /// Each makes one small call.
    NewConnections(Call),
}

/// What became of a flood's requests.
#[derive(Default)]
pub struct Tally {
    pub served: Cell<u64>,
    /// With 429.
    pub refused: Cell<u64>,
}

/// Creates the objects that the floods read and change.
pub async fn prepare(flooder: &Caller) -> Result<()> {
    let connection = flooder.connect().await?;
    let create = Protocol::Http.create(target("configmaps", NAMESPACE, "large"), large("large"));
    connection.succeed(&create).await?;
    let pod = json!({"spec": objects::pod_spec()});
    connection.succeed(&Protocol::Http.create(target("pods", NAMESPACE, "changing"), pod)).await.map(drop)
}

pub fn all() -> Vec<(&'static str, Flood)> {
    let both = |call: &dyn Fn(Protocol) -> Call| Protocol::BOTH.map(call).to_vec();
    // Two different values, since a write that changes nothing is cheap.
    let changing =
        |call: &dyn Fn(Protocol, char) -> Call| vec![call(Protocol::Http, 'a'), call(Protocol::Grpc, 'b')];
    let (pods, config_map) = (|| selection("pods", NAMESPACE), |name| target("configmaps", NAMESPACE, name));
    let label = |value: char| json!({"metadata": {"labels": {"flood": value}}});
    let terms = |count: usize, term: fn(usize) -> String| Vec::from_iter((0..count).map(term)).join(",");
    let fields = terms(850, |number| format!("status.phase!={number}")) + ",status.phase=None";
    let labels = terms(1500, |number| format!("k{number}!=v")) + ",!app";
    let pod_list = Protocol::Http.list(pods());
    let openapi =
        ["/openapi/v2", "/openapi/v3/api/v1", "/openapi/v3/apis/apps/v1", "/apis"].map(Call::http_get);

    let repeated = [
        ("field selectors", both(&|protocol| protocol.list(pods().fields(&fields)))),
        ("label selectors", both(&|protocol| protocol.list(pods().labels(&labels)))),
        ("tables", both(&|protocol| protocol.table(pods()))),
        ("large lists", both(&|protocol| protocol.list(pods()))),
        (
            "YAML and pretty lists",
            vec![
                Call { accept: "application/yaml", ..pod_list.clone() },
                Call { path: pod_list.path.clone() + "&pretty=true", ..pod_list },
            ],
        ),
        ("large writes", large_writes()),
        (
            "patches of a large object",
            changing(&|protocol, value| protocol.merge(config_map("large"), &label(value))),
        ),
        (
            "applies of many fields",
            changing(&|protocol, value| protocol.apply(config_map("wide"), &wide(value))),
        ),
        ("batches", vec![batch('a'), batch('b')]),
        ("OpenAPI and discovery", openapi.into()),
    ];
    let watches = Flood::Watches {
        // The first scan every pod and match none, and the others are sent each change.
        watches: [fields.clone(), fields.replace("status.phase=None", "metadata.name=changing")]
            .iter()
            .flat_map(|fields| both(&|protocol| protocol.watch(pods().fields(fields), 0)))
            .collect(),
        changes: changing(&|protocol, value| {
            protocol.merge(target("pods", NAMESPACE, "changing"), &label(value))
        }),
    };
    let others = [
        ("many watches", watches),
        ("unread answers", Flood::UnreadAnswers(both(&|protocol| protocol.get(config_map("large"))))),
        ("unread lists", Flood::UnreadAnswers(both(&|protocol| protocol.list(pods())))),
        (
            "slow bodies",
            Flood::SlowBodies(both(&|protocol| protocol.create(config_map("slow"), large("slow")))),
        ),
        ("idle connections", Flood::IdleConnections),
        ("new connections", Flood::NewConnections(Protocol::Http.get(config_map("small")))),
    ];
    repeated.into_iter().map(|(kind, calls)| (kind, Flood::Repeated(calls))).chain(others).collect()
}

impl Flood {
    /// Goes on until it is dropped.
    pub async fn run(&self, flooder: &Caller, connections: usize, tally: &Tally) -> Result<()> {
        try_join_all((0..connections).map(|index| self.run_one(flooder, index, tally))).await.map(drop)
    }

    async fn run_one(&self, flooder: &Caller, index: usize, tally: &Tally) -> Result<()> {
        let connection = flooder.connect().await?;
        let nth = |calls: &[Call]| calls[index % calls.len()].clone();
        match self {
            Self::Repeated(calls) => repeat(&connection, calls, index, tally).await?,
            Self::Watches { watches, changes } => {
                let call = nth(watches);
                let watch = async |_| {
                    let mut events = connection.send(&call).await?.into_body();
                    while events.frame().await.transpose()?.is_some() {}
                    anyhow::Ok(())
                };
                let watches = try_join_all((0..OPEN_PER_CONNECTION).map(watch));
                tokio::try_join!(watches, repeat(&connection, changes, index, tally))?;
            }
            Self::UnreadAnswers(calls) => {
                let call = nth(calls);
                let hold = async |_| {
                    let response = connection.send(&call).await?;
                    if response.status().is_success() && !response.headers().contains_key("grpc-status") {
                        tally.served.update(|count| count + 1);
                        return pending().await;
                    }
                    tally.count(&Answer::read(response).await?)
                };
                try_join_all((0..OPEN_PER_CONNECTION).map(hold)).await?;
            }
            Self::SlowBodies(calls) => {
                let call = nth(calls);
                let stall =
                    async |_| tally.count(&Answer::read(connection.send_stalled(&call).await?).await?);
                try_join_all((0..SLOW_BODIES_PER_CONNECTION).map(stall)).await?;
            }
            Self::IdleConnections => {
                try_join_all((0..OPEN_PER_CONNECTION).map(|_| stay_connected(flooder, tally))).await?;
            }
            Self::NewConnections(call) => loop {
                tally.count(&flooder.connect().await?.call(call).await?)?;
            },
        }
        pending().await
    }
}

impl Tally {
    /// Any other refusal means that the flood is not what it claims to be.
    fn count(&self, answer: &Answer) -> Result<()> {
        match answer.code {
            ..300 => self.served.update(|count| count + 1),
            429 => self.refused.update(|count| count + 1),
            code => bail!("a request of the flood got {code}: {}", answer.message),
        }
        Ok(())
    }
}

async fn repeat(connection: &Connection, calls: &[Call], first: usize, tally: &Tally) -> Result<()> {
    for call in calls.iter().cycle().skip(first) {
        tally.count(&connection.call(call).await?)?;
    }
    Ok(())
}

async fn stay_connected(flooder: &Caller, tally: &Tally) -> Result<()> {
    loop {
        let socket = TcpStream::connect(flooder.address).await?;
        tally.served.update(|count| count + 1);
        // The server sends nothing before a handshake, so this waits for it to hang up.
        socket.readable().await?;
    }
}

/// A megabyte that differs each time, and does not shrink when it is compressed.
fn large(name: &str) -> Value {
    let value: String = (0..1_000_000).map(|_| fastrand::alphanumeric()).collect();
    config_map_with(name, json!({"key": value}))
}

/// Two states for each of several objects, since the writes to one object take turns.
fn large_writes() -> Vec<Call> {
    let apply = |protocol: Protocol, name: String| {
        protocol.apply(target("configmaps", NAMESPACE, &name), &large(&name))
    };
    let names = (0..LARGE_OBJECTS).map(|number| format!("large-{number}"));
    let protocols = Protocol::BOTH.into_iter().cycle();
    protocols.zip(names.clone().chain(names)).map(|(protocol, name)| apply(protocol, name)).collect()
}

fn config_map_with(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

/// Each of its keys has an entry in `managedFields`.
fn wide(value: char) -> Value {
    let data = Map::from_iter((0..10_000).map(|key| (format!("key-{key}"), json!(value))));
    config_map_with("wide", data.into())
}

/// Applies as many different objects as one batch may.
fn batch(letter: char) -> Call {
    let write = |number| {
        let name = format!("batched-{number}");
        let data = json!({"key": letter.to_string().repeat(5000)});
        let json = config_map_with(&name, data);
        let mut patch = PatchRequest {
            target: Some(target("configmaps", NAMESPACE, &name)),
            json: json.to_string(),
            options: Some(WriteOptions { field_manager: "flood".into(), ..Default::default() }),
            ..Default::default()
        };
        patch.set_type(patch_request::Type::Apply);
        BatchedWrite { verb: Some(Verb::Patch(patch)) }
    };
    Call::grpc("Batch", &BatchRequest { writes: (0..WRITES_PER_BATCH).map(write).collect() })
}
