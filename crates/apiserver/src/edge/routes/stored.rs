//! What the registry serves, and its history: one call to the [`Api`] for each operation.

use std::sync::Arc;

use flyball_api::ApiError;
use futures::{StreamExt, stream};
use prost::Message;

use super::{Handle, check_scope};
use crate::{
    Api, Selection, Served, Target, User,
    edge::{
        reply::Reply,
        request::{Operation, Verb, no_such_method},
    },
    registry::no_such_resource,
};

pub struct Stored {
    pub api: Api,
}

#[tonic::async_trait]
impl Handle for Stored {
    fn check_path(&self, verb: &Verb, target: &Target) -> Result<(), ApiError> {
        let registry = self.api.registry();
        let action = registry.actions().find(|action| action.leads_to(target));
        match (registry.find(&target.resource, &target.version), action) {
            (Ok(served), None) if !target.subresource.is_empty() => {
                check_scope(served.resource(), verb, target)?;
                served.check_verb(verb.as_str(), &target.subresource)
            }
            (Ok(served), _) => check_scope(served.resource(), verb, target),
            (Err(_), Some(action)) if *verb == Verb::Create => check_scope(&action.resource, verb, target),
            (Err(_), Some(_)) => Err(no_such_method()),
            (Err(_), None) => Err(no_such_resource()),
        }
    }

    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let (api, user) = (&self.api, &*user);
        Ok(match operation {
            Operation::Get { target, not_older_than } => {
                let answer = api.get(user, &target, not_older_than).await?;
                Reply::Object(target.resource, answer)
            }
            Operation::List(selection, options) => {
                let page = api.list(user, &selection, &options).await?;
                Reply::Page(self.served(&selection)?, page)
            }
            Operation::Watch(selections, start, progress) => {
                let served = selections.first().and_then(|first| self.served(first).ok());
                let watch = api.watch(user, selections, start, progress).await?;
                let batches = stream::try_unfold((api.clone(), watch), async |(api, mut watch)| {
                    let Some(mut batch) = watch.next().await.transpose()? else { return Ok(None) };
                    api.show_batch(&mut batch).await?;
                    Ok(Some((batch, (api, watch))))
                });
                Reply::Watch(served, batches.boxed())
            }
            Operation::Create(target, body, options) => {
                Reply::Written(target.resource.clone(), api.create(user, target, body, options).await?)
            }
            Operation::Replace(target, body, options) => {
                Reply::Written(target.resource.clone(), api.replace(user, target, body, options).await?)
            }
            Operation::Patch(target, how, patch, options) => {
                Reply::Written(target.resource.clone(), api.patch(user, target, how, patch, options).await?)
            }
            Operation::Delete(target, deletion, options) => {
                Reply::Written(target.resource.clone(), api.delete(user, target, deletion, options).await?)
            }
            Operation::DeleteCollection(selection, deletion, options) => {
                let deleted = api.delete_collection(user, &selection, deletion, options).await?;
                Reply::DeletedCollection(self.served(&selection)?, deleted)
            }
            Operation::Discover => Reply::Resources(api.registry()),
            Operation::History(request) => Reply::Message(api.history(user, &request)?.encode_to_vec()),
            Operation::Undo { target, id, dry_run } => {
                Reply::Message(api.undo(user, target, id, dry_run).await?.encode_to_vec())
            }
            _ => return Err(no_such_method()),
        })
    }
}

impl Stored {
    fn served(&self, selection: &Selection) -> Result<Arc<Served>, ApiError> {
        self.api.registry().find(&selection.resource, &selection.version).cloned()
    }
}

/// `POST bindings`, the older way to `POST pods/NAME/binding`.
pub struct Bindings {
    pub api: Api,
}

#[tonic::async_trait]
impl Handle for Bindings {
    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let Operation::Create(mut target, binding, options) = operation else { return Err(no_such_method()) };
        target.key.name = binding.value["metadata"]["name"].as_str().unwrap_or_default().into();
        let pod = Target::new("pods", target.key).subresource("binding");
        Ok(Reply::Written(target.resource, self.api.create(&user, pod, binding, options).await?))
    }
}
