//! `flyball.v1.Elections`.

use flyball_api::{
    ApiError, ObjectKey,
    proto::{self, elections_server::Elections},
};
use futures::{StreamExt, TryStreamExt, future::ready};
use tonic::{Request, Response, Status, Streaming};

use super::{Replies, Service, open};
use crate::{Candidacy, Target, edge::StreamGuard, registry::LEASES};

#[tonic::async_trait]
impl Elections for Service {
    type CampaignStream = Replies<proto::Term>;

    async fn campaign(
        &self,
        request: Request<Streaming<proto::Candidacy>>,
    ) -> Result<Response<Self::CampaignStream>, Status> {
        let (user, mut messages) = open(request);
        let first = messages.message().await?.ok_or_else(|| ApiError::bad_request("expected a candidacy"))?;
        let candidacy = Candidacy {
            lease: ObjectKey::new(first.namespace, first.lease),
            identity: first.identity,
            duration_seconds: first.duration_seconds,
        };
        let lease = Target::new(LEASES, candidacy.lease.clone());
        let messages = StreamGuard::of(&self.0.api, user.clone(), "update", lease)
            .wrap(messages.map_err(ApiError::from));
        let heartbeats = messages.take_while(|message| ready(message.is_ok())).map(drop).boxed();
        let terms = self.0.api.campaign(&user, candidacy, heartbeats).await?;
        Ok(Response::new(terms.map(|term| Ok(term.into())).boxed()))
    }
}
