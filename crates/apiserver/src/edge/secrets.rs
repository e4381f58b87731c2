//! The stage that keeps Secrets' data from a user who may write them but not read them. See [`secret_metadata`].

use flyball_api::ApiError;

use super::{
    reply::Reply,
    request::{Operation, Options, Request, RequestTarget},
};
use crate::{Answer, Detail, access::secret_metadata};

/// Present for a request of such a user about Secrets.
pub struct SecretFilter(());

impl SecretFilter {
    /// Refuses such a request over HTTP, where the right to read only metadata does not exist.
    pub fn of(request: &Request) -> Result<Option<Self>, ApiError> {
        let resource = request.target.resource().map(|(resource, ..)| resource);
        let Some(resource) = resource.filter(|resource| secret_metadata::applies(&request.user, resource))
        else {
            return Ok(None);
        };
        if let Options::Grpc(_) = request.options {
            return Ok(Some(Self(())));
        }
        let name = if let RequestTarget::Object(target) = &request.target { &*target.key.name } else { "" };
        Err(ApiError::forbidden(resource, name, "this user sees no Secret's data"))
    }

    pub fn check(&self, operation: &Operation) -> Result<(), ApiError> {
        match operation {
            Operation::Patch(target, _, patch, _) => secret_metadata::check_patch(target, &patch.value),
            _ => Ok(()),
        }
    }

    /// Leaves only metadata in the answer to a write.
    pub fn apply(&self, reply: &mut Reply) -> Result<(), ApiError> {
        if let Reply::Written(_, written) = reply
            && let Answer::Object(secret) = &written.answer
        {
            let metadata = secret_metadata::to_json(secret, Detail::MetadataWithoutManagedFields);
            written.answer = Answer::Document(serde_json::from_str(&metadata).map_err(ApiError::internal)?);
        }
        Ok(())
    }
}
