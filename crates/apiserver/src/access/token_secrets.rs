//! Secrets that ask for a ServiceAccount's token, and get one that never expires.
//!
//! They are filled in just after they are written, so the right to create a Secret alone reveals no token.
//! They are deleted with their account.

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::{ApiError, FieldSelector, Revision, Uid};
use serde_json::json;

use super::{
    SECRETS, SERVICE_ACCOUNTS, own_write,
    tokens::{Binding, ISSUER, Tokens},
    unless_overtaken,
};
use crate::{
    Api, ChangeKind, Deletion, Detail, Object, Part, PatchType, Progress, Selection, Target, User,
    WatchStart, json::text,
};

const TYPE: &str = "kubernetes.io/service-account-token";
const ACCOUNT_NAME: &str = "kubernetes.io/service-account.name";
const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";

/// Runs until the server stops. The Secret and its account may come in either order.
pub async fn keep_up(api: &Api, tokens: &Tokens, root_pem: &str) -> Result<(), ApiError> {
    let secrets = Selection { fields: FieldSelector::equal("type", TYPE), ..Selection::all(SECRETS) };
    let selections = vec![secrets.clone(), Selection::all(SERVICE_ACCOUNTS)];
    let start = WatchStart::Snapshot { not_older_than: Revision::ZERO };
    let mut watch = api.watch(&User::system(), selections, start, Progress::Never).await?;
    while let Some(batch) = watch.next().await.transpose()? {
        for change in batch.changes {
            let beside = || {
                api.cache().select(&Selection {
                    namespace: change.object.key().namespace.clone(),
                    ..secrets.clone()
                })
            };
            let affected = match (change.kind, change.object.served().resource().id == SECRETS) {
                (ChangeKind::Added | ChangeKind::Modified, true) => vec![change.object.clone()],
                (ChangeKind::Added, false) if batch.part == Part::Changes => beside(),
                (ChangeKind::Deleted, false) => {
                    delete_those_of(api, change.object.uid(), beside()).await?;
                    continue;
                }
                _ => continue,
            };
            for secret in &affected {
                match unless_overtaken(fill_in(api, tokens, root_pem, secret).await) {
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

pub fn holds(secret: &Object, token: &str) -> bool {
    secret.to_value(Detail::WithoutManagedFields)["data"]["token"] == BASE64_STANDARD.encode(token)
}

async fn delete_those_of(api: &Api, account: &Uid, mut secrets: Vec<Object>) -> Result<(), ApiError> {
    secrets.retain(|secret| {
        secret.to_value(Detail::Metadata)["metadata"]["annotations"][ACCOUNT_UID] == account.as_str()
    });
    for secret in secrets {
        let deletion = Deletion { if_uid: Some(secret.uid().clone()), ..Deletion::default() };
        let target = Target::new(SECRETS, secret.key().clone());
        unless_overtaken(api.delete(&User::system(), target, deletion, own_write()).await.map(drop))?;
    }
    Ok(())
}

async fn fill_in(api: &Api, tokens: &Tokens, root_pem: &str, secret: &Object) -> Result<(), ApiError> {
    let value = secret.to_value(Detail::WithoutManagedFields);
    let annotation = |key| text(&value["metadata"]["annotations"][key]);
    let account = api.cache().get(&SERVICE_ACCOUNTS, &secret.key().sibling(annotation(ACCOUNT_NAME)));
    let account = account.filter(|account| ["", account.uid().as_str()].contains(&annotation(ACCOUNT_UID)));
    let Some(account) = account else { return Ok(()) };

    let mut data = json!({
        "ca.crt": BASE64_STANDARD.encode(root_pem),
        "namespace": BASE64_STANDARD.encode(secret.key().namespace.as_str()),
    });
    if text(&value["data"]["token"]).is_empty() {
        let mut binding = Binding::to(&account);
        binding.secret = Some(secret.into());
        data["token"] =
            BASE64_STANDARD.encode(tokens.issue(binding, vec![ISSUER.into()], api.now(), None)?).into();
    }
    // A patch that changes nothing is not committed, so this comes to rest.
    let metadata = json!({"resourceVersion": secret.revision(), "annotations": {ACCOUNT_UID: account.uid()}});
    let patch = json!({"metadata": metadata, "data": data}).into();
    let target = Target::new(SECRETS, secret.key().clone());
    api.patch(&User::system(), target, PatchType::Merge, patch, own_write()).await.map(drop)
}
