//! Secrets that ask for a ServiceAccount's token, and get one that never expires.
//!
//! They are filled in just after they are written, so the right to create a Secret alone reveals no token.
//! They are deleted with their account.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::well_known::annotations::{SERVICE_ACCOUNT_NAME, SERVICE_ACCOUNT_UID};
use flyball_api::{ApiError, FieldSelector, Revision, Uid, well_known::secret_types::SERVICE_ACCOUNT_TOKEN};
use serde_json::json;

use super::tokens::{Binding, Tokens};
use crate::registry::{SECRETS, SERVICE_ACCOUNTS};
use crate::write::{Intent, Writer};
use crate::{
    ChangeKind, Deletion, Detail, Object, Part, Progress, Selection, Target, WatchStart, json::text, retry,
};

/// Runs until the server stops. The Secret and its account may come in either order.
pub async fn run(writer: &Arc<Writer>, tokens: &Tokens, root_pem: &str) -> Result<(), ApiError> {
    let secrets =
        Selection { fields: FieldSelector::equal("type", SERVICE_ACCOUNT_TOKEN), ..Selection::all(SECRETS) };
    let selections = vec![secrets.clone(), Selection::all(SERVICE_ACCOUNTS)];
    let start = WatchStart::Snapshot { not_older_than: Revision::ZERO };
    let mut watch = writer.cache().watch(selections, start, Progress::Never).await?;
    while let Some(batch) = watch.next().await.transpose()? {
        for change in batch.changes {
            let in_namespace = || {
                writer.cache().select(&Selection {
                    namespace: change.object.key().namespace.clone(),
                    ..secrets.clone()
                })
            };
            let affected = match (change.kind, change.object.served().resource().id == SECRETS) {
                (ChangeKind::Added | ChangeKind::Modified, true) => vec![change.object.clone()],
                (ChangeKind::Added, false) if batch.part == Part::Changes => in_namespace(),
                (ChangeKind::Deleted, false) => {
                    delete_those_of(writer, change.object.uid(), in_namespace()).await?;
                    continue;
                }
                _ => continue,
            };
            for secret in &affected {
                match retry::ignore_stale(fill_in(writer, tokens, root_pem, secret).await) {
                    // One that is immutable or full must not hold up the others.
                    Err(error) if error.reason.http_code() < 500 => {
                        tracing::warn!(secret = %secret.key(), reason = error.reason.as_str(), "cannot fill in a token");
                    }
                    outcome => outcome?,
                }
            }
        }
    }
    Ok(())
}

async fn delete_those_of(
    writer: &Arc<Writer>,
    account: &Uid,
    mut secrets: Vec<Object>,
) -> Result<(), ApiError> {
    secrets.retain(|secret| {
        secret.to_value(Detail::Metadata)["metadata"]["annotations"][SERVICE_ACCOUNT_UID] == account.as_str()
    });
    for secret in secrets {
        let deletion = Deletion { if_uid: Some(secret.uid().clone()), ..Deletion::default() };
        let target = Target::new(SECRETS, secret.key().clone());
        retry::ignore_stale(writer.write_as_server(target, Intent::Delete(deletion)).await)?;
    }
    Ok(())
}

async fn fill_in(
    writer: &Arc<Writer>,
    tokens: &Tokens,
    root_pem: &str,
    secret: &Object,
) -> Result<(), ApiError> {
    let value = secret.to_value(Detail::WithoutManagedFields);
    let annotation = |key| text(&value["metadata"]["annotations"][key]);
    let account =
        writer.cache().get(&SERVICE_ACCOUNTS, &secret.key().sibling(annotation(SERVICE_ACCOUNT_NAME)));
    let account =
        account.filter(|account| ["", account.uid().as_str()].contains(&annotation(SERVICE_ACCOUNT_UID)));
    let Some(account) = account else { return Ok(()) };

    let mut data = json!({
        "ca.crt": BASE64_STANDARD.encode(root_pem),
        "namespace": BASE64_STANDARD.encode(secret.key().namespace.as_str()),
    });
    if text(&value["data"]["token"]).is_empty() {
        let mut binding = Binding::to(&account);
        binding.secret = Some(secret.into());
        data["token"] = BASE64_STANDARD
            .encode(tokens.issue(binding, vec![tokens.issuer().url.clone()], writer.clock().now(), None)?)
            .into();
    }
    // A patch that changes nothing is not committed, so this does not loop.
    let metadata =
        json!({"resourceVersion": secret.revision(), "annotations": {SERVICE_ACCOUNT_UID: account.uid()}});
    let patch = json!({"metadata": metadata, "data": data});
    let target = Target::new(SECRETS, secret.key().clone());
    writer.write_as_server(target, Intent::merge(patch)).await.map(drop)
}
