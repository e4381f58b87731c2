//! Create, replace, patch and delete.

use axum::{body::Body, response::Response};
use flyball_api::{ApiError, SmolStr};
use http::{
    HeaderValue, StatusCode,
    header::{USER_AGENT, WARNING},
};
use serde_json::{Value, json};

use super::{
    Call, Verb,
    media::{Format, View},
};
use crate::{Answer, Attributes, Effect, Object, PatchType, Target, WriteOptions, Written};

/// Python's client refuses a response with more than a hundred headers.
const WARNINGS: usize = 50;
/// Warnings are cut to this length only if together they exceed `WHOLE_WARNINGS_BYTES`.
const WARNING_CHARACTERS: usize = 512;
/// Half of what Node.js allows for all of a response's headers.
const WHOLE_WARNINGS_BYTES: usize = 8192;
const MANAGER_BYTES: usize = 128;

impl Call {
    pub(super) async fn write(&self, verb: Verb, target: Target, body: Body) -> Result<Response, ApiError> {
        let (api, user, style) = (&self.edge.api, &self.user, self.negotiate()?);
        // The pipeline checks again. This check spares the server a stranger's body.
        api.authorize(user, &Attributes::of(verb.as_str(), &target))?;
        self.check_served(verb, &target)?;
        let bytes = self.edge.limits.read(body).await?;
        let _seat = self.edge.limits.seat(&target.resource)?;
        let written = match verb {
            Verb::Create => {
                api.create(user, target, self.decode_object(&bytes)?, self.options("CreateOptions")?).await
            }
            Verb::Update => {
                api.replace(user, target, self.decode_object(&bytes)?, self.options("UpdateOptions")?).await
            }
            _ => {
                let (patch_type, patch) = self.decode_patch(&bytes)?;
                let options = match patch_type {
                    PatchType::Apply { .. } => self.query.write_options("PatchOptions"),
                    _ => self.options("PatchOptions"),
                };
                api.patch(user, target, patch_type, patch, options?).await
            }
        };
        self.written(style, written?, verb)
    }

    /// `POST bindings`, the older way to `POST pods/NAME/binding`.
    pub(super) async fn bind(&self, mut target: Target, body: Body) -> Result<Response, ApiError> {
        let style = self.negotiate()?;
        let bytes = self.edge.limits.read(body).await?;
        let _seat = self.edge.limits.seat(&target.resource)?;
        let binding = self.decode_object(&bytes)?;
        target.key.name = binding.value["metadata"]["name"].as_str().unwrap_or_default().into();
        let target = Target { resource: "pods".into(), ..target }.subresource("binding");
        let written =
            self.edge.api.create(&self.user, target, binding, self.options("CreateOptions")?).await?;
        self.written(style, written, Verb::Create)
    }

    pub(super) async fn delete(&self, target: Target, body: Body) -> Result<Response, ApiError> {
        let style = self.negotiate()?;
        let bytes = self.edge.limits.read(body).await?;
        let _seat = self.edge.limits.seat(&target.resource)?;
        let (deletion, options) = self.decode_deletion(&bytes)?;
        let mut written = self.edge.api.delete(&self.user, target, deletion, options).await?;
        if let (Effect::Removed, Answer::Object(object)) = (written.effect, &written.answer)
            && !object.served().definition.rules.returns_deleted_object()
        {
            written.answer = Answer::Document(removal(object));
        }
        self.written(style, written, Verb::Delete)
    }

    pub(super) async fn delete_collection(&self, target: &Target, body: Body) -> Result<Response, ApiError> {
        let (style, selection) = (self.negotiate()?, self.query.selection(target)?);
        let bytes = self.edge.limits.read(body).await?;
        let _seat = self.edge.limits.seat(&target.resource)?;
        let (deletion, options) = self.decode_deletion(&bytes)?;
        self.page(
            style,
            target,
            self.edge.api.delete_collection(&self.user, &selection, deletion, options).await?,
        )
    }

    /// So that a call such as `exec` is told that it is not served, and not that it lacks a body.
    fn check_served(&self, verb: Verb, target: &Target) -> Result<(), ApiError> {
        let registry = self.edge.api.registry();
        let is_action = registry
            .actions()
            .any(|action| action.resource.id == target.resource && target.subresource == action.subresource);
        if is_action || target.subresource.is_empty() {
            return Ok(());
        }
        registry.find(&target.resource, &target.version)?.check_verb(verb.as_str(), &target.subresource)
    }

    /// With the client's program as the field manager, unless the query names one.
    fn options(&self, kind: &'static str) -> Result<WriteOptions, ApiError> {
        let mut options = self.query.write_options(kind)?;
        if options.field_manager.is_empty() {
            let program = self.header(USER_AGENT).split('/').next().unwrap_or_default();
            options.field_manager =
                program.chars().filter(|c| !c.is_control()).take(MANAGER_BYTES).collect::<SmolStr>();
        }
        Ok(options)
    }

    fn written(&self, style: (Format, View), written: Written, verb: Verb) -> Result<Response, ApiError> {
        let mut response = self.answer(style, written.answer)?;
        if verb == Verb::Create || written.effect == Effect::Created {
            *response.status_mut() = StatusCode::CREATED;
        }
        let are_short = written.warnings.iter().map(String::len).sum::<usize>() <= WHOLE_WARNINGS_BYTES;
        let max_characters = if are_short { usize::MAX } else { WARNING_CHARACTERS };
        for text in written.warnings.iter().take(WARNINGS) {
            response.headers_mut().append(WARNING, warning(text, max_characters));
        }
        Ok(response)
    }
}

fn removal(object: &Object) -> Value {
    let resource = &object.served().resource().id;
    let mut details = json!({"name": object.key().name, "kind": resource.plural(), "uid": object.uid()});
    if !resource.group().is_empty() {
        details["group"] = resource.group().into();
    }
    json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "details": details})
}

/// Warnings quote what users wrote, and clients print them, so no control character gets through.
fn warning(text: &str, max_characters: usize) -> HeaderValue {
    let mut header = String::from("299 - \"");
    for character in text.chars().take(max_characters) {
        header.extend(matches!(character, '"' | '\\').then_some('\\'));
        header.push(if character.is_control() { ' ' } else { character });
    }
    header.push('"');
    HeaderValue::from_bytes(header.as_bytes()).expect("it has no control characters")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_warning_stays_inside_its_quotes() {
        assert_eq!(
            super::warning("a \"b\"\\\r\nX: \u{1b}[é", 100).as_bytes(),
            r#"299 - "a \"b\"\\  X:  [é""#.as_bytes()
        );
    }
}
