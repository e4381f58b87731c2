//! The stages of every request, in their order. No handler and no protocol calls a stage by itself.
//!
//! ```text
//! serve     metrics and the audit log
//! admit       read barrier ─ authenticate ─ count the connection and the open request
//! answer        parse ─ (perform) ─ encode ─ send within the caller's limits
//! perform         authorize ─ count a stream ─ read the body ─ queue ─ decode ─ route ─ hide Secrets ─ guard a stream
//! ```
//!
//! Each call of a batch has a line in the audit log and passes `perform` by itself. From `parse` on, all work is
//! done on the caller's share of the CPU.

use std::sync::Arc;

use axum::{body::Body, response::Response};
use flyball_api::ApiError;
use futures::FutureExt;
use http::request::Parts;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{
    ClusterSlot, EdgeConfig,
    audit::{AuditEntry, AuditLog},
    authentication::{Authentication, impersonation},
    authorization::Authorization,
    grpc,
    limits::{
        Charge, Content, FairQueue, Flow, FlowControl, FlowKey, Flows, MAX_BODY_BYTES, Peer, Placement,
        Quota, ResponseBody,
    },
    reply::{Outcome, Reply, Style},
    request::{Operation, Options, Request, Verb},
    rest::{self, PathStyle},
    routes::{Class, Credentials, Handler, Pattern, Route, Routes},
    secrets::SecretFilter,
    stream_guard::StreamGuard,
    tunnel::Tunnel,
};
use crate::{
    Api, User,
    access::Access,
    aggregator::Aggregator,
    registry::{LEASES, no_such_resource},
    task::RequestContext,
    telemetry::RequestTimer,
    users::MASTERS,
};

/// Decoding a larger body is known to be long work.
const LONG_BODY_BYTES: usize = 64 << 10;

pub struct Pipeline {
    api: Api,
    audit_log: Option<AuditLog>,
    authentication: Authentication,
    authorization: Authorization,
    flows: Flows,
    flow_control: FlowControl,
    queue: FairQueue,
    routes: Routes,
    tunnel: Arc<Tunnel>,
}

/// Who sent a request, and what the request counts against them.
struct Caller {
    user: Arc<User>,
    flow: Arc<Flow>,
    open: Option<Charge>,
    /// Set once a FlowSchema has matched the request.
    placement: Option<Placement>,
}

impl Caller {
    fn new(user: Arc<User>, flow: Arc<Flow>, open: Option<Charge>) -> Self {
        Self { user, flow, open, placement: None }
    }
}

impl Pipeline {
    pub fn new(
        api: &Api,
        access: &Arc<Access>,
        cluster: &ClusterSlot,
        aggregator: &Arc<Aggregator>,
        EdgeConfig { limits, audit_log }: EdgeConfig,
        stopping: &CancellationToken,
    ) -> Self {
        let tunnel = Arc::default();
        Self {
            api: api.clone(),
            audit_log,
            authentication: Authentication::new(api.cache(), api.clock(), access, cluster),
            authorization: Authorization { api: api.clone(), access: access.clone() },
            flows: Flows::new(&limits),
            flow_control: FlowControl::new(api.cache(), limits.requests_in_flight),
            queue: FairQueue::new(limits.requests_in_flight),
            routes: Routes::new(api, access, &tunnel, cluster, aggregator, stopping),
            tunnel,
        }
    }

    pub async fn serve(self: Arc<Self>, request: http::Request<Body>) -> Response {
        let (head, body) = request.into_parts();
        let method = grpc::Method::at(head.uri.path());
        let timer = RequestTimer::start(method.map_or(head.method.as_str(), |method| method.name()));
        let mut entry = AuditEntry::begin(self.audit_log.as_ref(), &head);
        let refuse = if grpc::is_call(&head.headers) { grpc::refusal } else { rest::refusal };

        let route = self.routes.at_path(head.uri.path());
        let (caller, outcome) = match self.admit(&head, route, &mut entry).await {
            Ok(mut caller) => {
                let outcome = self.answer(&mut caller, method, route, head, body, &mut entry).await;
                (caller, outcome)
            }
            Err(error) => (self.unadmitted(head, route, &mut entry), Err(error)),
        };

        let (status, mut response) = match outcome {
            Ok((status, response)) => (Ok(status), response),
            Err(error) => (Err(error.clone()), refuse(error)),
        };
        entry.add_id_to(response.headers_mut());
        caller.placement.iter().for_each(|placement| placement.add_to(response.headers_mut()));
        finish(timer, entry, status.as_ref().copied());
        response.map(|content| Body::new(ResponseBody::new(content, caller.flow, caller.open)))
    }

    /// `route` is known by now if the path alone decides it.
    async fn admit(
        &self,
        head: &Parts,
        route: Option<&Route>,
        entry: &mut AuditEntry,
    ) -> Result<Caller, ApiError> {
        let credentials = route.map_or(Credentials::Any, |route| route.permission.credentials());
        let is_probe = route.is_some_and(|route| route.class == Class::Probe);
        // Tokens, roles and served kinds are read from the cache, so this comes before everything.
        if credentials != Credentials::None && !is_probe {
            self.api.refresh().await?;
        }

        let mut user = self.authentication.identify(head, credentials).await?;
        entry.set_caller(&user);
        let mut flow_name = user.name.clone();
        if credentials == Credentials::Any
            && let Some(wanted) = impersonation(&head.headers)?
        {
            entry.set_impersonated_name(&wanted.name);
            // Anybody else could multiply their share by impersonating many users.
            if user.is_in(MASTERS) {
                flow_name = wanted.name.clone();
            }
            user = self.authentication.impersonate(&user, wanted)?;
            entry.set_impersonated(&user);
        }

        let is_for_leases = head.uri.path().starts_with("/apis/coordination.k8s.io/v1/");
        let flow = self.flows.get(FlowKey { user: flow_name, is_for_leases });
        if credentials != Credentials::None
            && let Some(peer) = head.extensions.get::<Arc<Peer>>()
        {
            peer.assign_to(&flow)?;
        }
        // All anonymous callers are one flow, so one of them could use up the others' health checks.
        let is_counted = !(is_probe && credentials == Credentials::None);
        let open = is_counted.then(|| flow.take(Quota::Requests, 1)).transpose()?;
        Ok(Caller::new(user, flow, open))
    }

    /// For a request that was not admitted. The audit log still says what it asked for, if its head tells.
    fn unadmitted(&self, head: Parts, route: Option<&Route>, entry: &mut AuditEntry) -> Caller {
        let user = self.authentication.anonymous.clone();
        if entry.is_logged()
            && let Ok(request) = rest::parse(user.clone(), head, Body::empty(), path_style(route))
        {
            entry.set_request(&request.verb, &request.target);
        }
        let flow = self.flows.get(FlowKey { user: user.name.clone(), is_for_leases: false });
        Caller::new(user, flow, None)
    }

    /// Returns the response with its status as HTTP would give it.
    async fn answer(
        self: &Arc<Self>,
        caller: &mut Caller,
        method: Option<grpc::Method>,
        route: Option<&Route>,
        head: Parts,
        body: Body,
        entry: &mut AuditEntry,
    ) -> Result<(u16, http::Response<Content>), ApiError> {
        let peer = head.extensions.get::<Arc<Peer>>().cloned();
        let parse = async {
            match method {
                Some(method) => {
                    method.parse(caller.user.clone(), head, body, &caller.flow, &self.tunnel).await
                }
                None => rest::parse(caller.user.clone(), head, body, path_style(route)),
            }
        };
        let request = RequestContext::new(&caller.flow.share, None).run(parse.boxed()).await?;
        entry.set_request(&request.verb, &request.target);

        let route = route.unwrap_or_else(|| self.routes.of(&request));
        caller.flow = self.flow_of(&request, &caller.flow);
        let context = RequestContext::new(&caller.flow.share, entry.annotation_sink());
        let respond = async {
            let verb = request.verb.clone();
            let (reply, style) = self.perform(request, route, caller, &context, entry).await?;
            if route.class == Class::Unary {
                // Many requests can pass the queue before the first is encoded. A write is done, so is answered anyway.
                caller
                    .flow
                    .answers
                    .admit()
                    .await
                    .or_else(|full| if verb.is_read() { Err(full) } else { Ok(()) })?;
            }
            let status = reply.status(verb == Verb::Create).as_u16();
            let response = match reply {
                Reply::Http(response) => response,
                Reply::Upgrade(response, session) => {
                    // The session takes over the connection, and so what the two count against the caller.
                    let (held, session) = ((peer, caller.open.take()), (session.run)(session.interruption));
                    tokio::spawn(session.map(|()| drop(held)));
                    response.map(|_| Content::default())
                }
                reply if method.is_some() => grpc::encode(reply, style, self.api.clock())?,
                reply => rest::encode(reply, style, &verb, self.api.clock())?,
            };
            Ok((status, response))
        };
        context.clone().run(respond.boxed()).await
    }

    async fn perform(
        self: &Arc<Self>,
        request: Request,
        route: &Route,
        Caller { flow, open, placement, .. }: &mut Caller,
        context: &Arc<RequestContext>,
        entry: &mut AuditEntry,
    ) -> Outcome {
        let allowed =
            self.authorization.check(route.permission, &request.user, &request.verb, &request.target);
        let secrets = allowed.and_then(|()| SecretFilter::of(&request));
        entry.set_decision(secrets.is_ok());
        let secrets = secrets?;

        let mut guard = None;
        if route.class.is_stream() {
            *open = Some(flow.take(Quota::Streams, 1)?);
            guard = Some(self.stream_guard(&request, route));
        }

        let Request { user, verb, target, options, mut body } = request;
        if let Options::Http(head) = &options {
            route.check_path(&verb, head)?;
        }
        // Before the queue, so that a slow client keeps no place in it.
        if verb.takes_body() && !matches!(route.handler, Handler::Http(_)) {
            body.read_to_end(flow, MAX_BODY_BYTES).await?;
        }

        let mut permit = None;
        if route.class.is_queued() {
            *placement = self.flow_control.place(&flow.key, &user, verb.as_str(), || target.asked());
            permit = match placement {
                Some(placement) => placement.enter().await?,
                None => Some(self.queue.enter(flow).await?),
            };
            flow.answers.admit().await?;
        }
        let mut proxied = None;
        if route.class == Class::Proxy {
            (permit, proxied) = (None, Some(flow.take(Quota::ProxiedRequests, 1)?));
        }
        if let Some(cpu) = flow.share.cpu.as_ref().filter(|_| body.bytes().len() > LONG_BODY_BYTES) {
            cpu.expect_long_poll().await;
        }

        let (mut operation, style) = match (options, &route.handler) {
            (Options::Http(head), Handler::Http(_)) => {
                let body = std::mem::take(&mut body).into_unread();
                (Operation::Http { head, body, flow: flow.clone() }, Style::default())
            }
            (Options::Grpc(_), Handler::Http(_)) => return Err(no_such_resource()),
            (Options::Http(head), _) => rest::decode(&head, &verb, target, body.bytes())?,
            (Options::Grpc(decode), _) => decode(body.bytes())?,
        };
        context.hold(Box::new((permit, proxied, body.into_charge())));

        secrets.iter().try_for_each(|secrets| secrets.check(&operation))?;
        guard.iter().for_each(|guard| guard.guard_input(&mut operation));
        let mut reply = match &route.handler {
            Handler::Api(handler) | Handler::Http(handler) => match guard.as_mut() {
                Some(guard) if route.class.reviews_while_idle() => {
                    guard.watch(handler.handle(user, operation)).await?
                }
                _ => handler.handle(user, operation).await?,
            },
            Handler::Batch => self.start_batch(operation, flow, context, entry)?,
        };
        secrets.iter().try_for_each(|secrets| secrets.apply(&mut reply))?;
        entry.set_reply(&reply, guard.is_some());
        Ok((if let Some(guard) = guard { guard.guard_reply(reply) } else { reply }, style))
    }

    /// Gives each call the task and the stages that it would have alone.
    fn start_batch(
        self: &Arc<Self>,
        batch: Operation,
        flow: &Arc<Flow>,
        context: &Arc<RequestContext>,
        entry: &AuditEntry,
    ) -> Result<Reply, ApiError> {
        let Operation::Batch(calls) = batch else { return Err(no_such_resource()) };
        let open = flow.take(Quota::Requests, calls.len())?;
        let mut outcomes = JoinSet::new();
        for (position, (method, request)) in (0..).zip(calls) {
            let (timer, mut entry) = (RequestTimer::start(method), entry.for_batched_call());
            request.iter().for_each(|request| entry.set_request(&request.verb, &request.target));
            let flow = request.as_ref().map_or_else(|_| flow.clone(), |request| self.flow_of(request, flow));
            let (pipeline, batch_context) = (self.clone(), context.clone());
            let context = RequestContext::new(&flow.share, entry.annotation_sink());
            let metered = context.clone();
            let call = async move {
                // It holds the charge for the batch's body, of which this call's is a part.
                let _batch_context = batch_context;
                let is_create = request.as_ref().is_ok_and(|request| request.verb == Verb::Create);
                let outcome = match request {
                    Ok(request) => {
                        let route = pipeline.routes.of(&request);
                        let mut caller = Caller::new(request.user.clone(), flow, None);
                        pipeline.perform(request, route, &mut caller, &context, &mut entry).await
                    }
                    Err(error) => Err(error),
                };
                finish(timer, entry, outcome.as_ref().map(|(reply, _)| reply.status(is_create).as_u16()));
                (position, outcome)
            };
            outcomes.spawn(metered.run(call.boxed()));
        }
        Ok(Reply::Batch(outcomes, open))
    }

    /// Over gRPC, only the message tells that a request is for a Lease.
    fn flow_of(&self, request: &Request, flow: &Arc<Flow>) -> Arc<Flow> {
        let is_for_leases = request.target.resource().is_some_and(|(resource, ..)| *resource == LEASES);
        if is_for_leases == flow.key.is_for_leases {
            return flow.clone();
        }
        self.flows.get(FlowKey { user: flow.key.user.clone(), is_for_leases })
    }

    fn stream_guard(&self, request: &Request, route: &Route) -> StreamGuard {
        let (authorization, permission) = (self.authorization.clone(), route.permission);
        let (verb, target) = (request.verb.clone(), request.target.clone());
        let review = Arc::new(move |user: &User| authorization.check(permission, user, &verb, &target));
        let reviews_while_idle = route.class.reviews_while_idle();
        StreamGuard::new(self.api.cache(), self.api.clock(), request.user.clone(), review, reviews_while_idle)
    }
}

fn path_style(route: Option<&Route>) -> PathStyle {
    match route.map(|route| route.pattern) {
        Some(Pattern::Aggregated) => PathStyle::Aggregated,
        _ => PathStyle::Own,
    }
}

fn finish(timer: RequestTimer, entry: AuditEntry, status: Result<u16, &ApiError>) {
    timer.finish(status.unwrap_or_else(ApiError::http_code));
    entry.finish(status);
}
