//! An operator on kube-rs, written the way its documentation has it. It defines `Memo` itself.

use std::{error::Error, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::{
    api::core::v1::ConfigMap, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, CustomResource, CustomResourceExt, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Controller, conditions,
        controller::Action,
        finalizer::{self, Event},
        wait::await_condition,
        watcher,
    },
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Memo", namespaced, status = "MemoStatus")]
struct MemoSpec {
    text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
struct MemoStatus {
    copied: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let client = Client::try_default().await?;
    let definitions = Api::<CustomResourceDefinition>::all(client.clone());
    if definitions.get_opt(Memo::crd_name()).await?.is_none() {
        definitions.create(&Default::default(), &Memo::crd()).await?;
    }
    await_condition(definitions, Memo::crd_name(), conditions::is_crd_established()).await?;
    operate(client).await;
    Ok(())
}

async fn operate(client: Client) {
    let retry = |_, error: &finalizer::Error<kube::Error>, _| {
        eprintln!("kube-rs: {error}");
        Action::requeue(Duration::from_millis(100))
    };
    Controller::new(Api::<Memo>::all(client.clone()), watcher::Config::default())
        .run(reconcile, retry, Arc::new(client))
        .for_each(async |_| {})
        .await;
}

async fn reconcile(memo: Arc<Memo>, client: Arc<Client>) -> Result<Action, finalizer::Error<kube::Error>> {
    let (name, namespace) = (memo.name_any(), memo.namespace().unwrap());
    let memos = Api::<Memo>::namespaced((*client).clone(), &namespace);
    let maps = Api::<ConfigMap>::namespaced((*client).clone(), &namespace);
    finalizer::finalizer(&memos, "example.com/copy", memo, |event| async {
        match event {
            Event::Apply(memo) => {
                let (ours, text) = (PatchParams::apply("memos").force(), &memo.spec.text);
                let copy = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"text": text}});
                maps.patch(&name, &ours, &Patch::Apply(copy)).await?;
                let status =
                    json!({"apiVersion": "example.com/v1", "kind": "Memo", "status": {"copied": text}});
                memos.patch_status(&name, &ours, &Patch::Apply(status)).await?;
            }
            Event::Cleanup(_) if maps.get_opt(&name).await?.is_none() => {}
            Event::Cleanup(_) => drop(maps.delete(&name, &Default::default()).await?),
        }
        Ok(Action::await_change())
    })
    .await
}
