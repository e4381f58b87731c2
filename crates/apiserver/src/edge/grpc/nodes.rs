//! `flyball.v1.Nodes`. Both calls need the verb `attend` on the node that they speak for.

use flyball_api::{
    ApiError, ObjectKey,
    proto::{self, nodes_server::Nodes},
};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::{Replies, Service, endless, open};
use crate::{Api, Attributes, Target, User, edge::StreamGuard};

#[tonic::async_trait]
impl Nodes for Service {
    type AttendStream = Replies<proto::Call>;
    type AnswerStream = Replies<proto::CallerFrame>;

    async fn attend(
        &self,
        request: Request<proto::AttendRequest>,
    ) -> Result<Response<Self::AttendStream>, Status> {
        let (user, request) = open(request);
        request.nodes.iter().try_for_each(|node| may_attend(&self.0.api, &user, node))?;
        let calls =
            self.0.tunnel.attend(&request.nodes).take_until(self.0.stopping.clone().cancelled_owned());
        let guard = StreamGuard::new(&self.0.api, user, move |api, user| {
            request.nodes.iter().try_for_each(|node| may_attend(api, user, node))
        });
        Ok(Response::new(endless(guard.wrap(calls.map(Ok)))))
    }

    async fn answer(
        &self,
        request: Request<Streaming<proto::AnswerFrame>>,
    ) -> Result<Response<Self::AnswerStream>, Status> {
        let (user, frames) = open(request);
        let edge = self.0.clone();
        // Inside the response, so that its headers do not wait for the first frame.
        let relay = async move {
            let guard = || StreamGuard::new(&edge.api, user.clone(), |_, _| Ok(()));
            let frames = guard().wrap(frames.map_err(ApiError::from)).boxed();
            let input = edge.tunnel.answer(frames, |node| may_attend(&edge.api, &user, node)).await?;
            Ok::<_, ApiError>(guard().wrap(input.map(Ok)))
        };
        Ok(Response::new(relay.try_flatten_stream().map_err(Status::from).boxed()))
    }
}

fn may_attend(api: &Api, user: &User, node: &str) -> Result<(), ApiError> {
    let target = Target::new("nodes", ObjectKey::cluster_wide(node));
    api.authorize(user, &Attributes::of("attend", &target))
}
