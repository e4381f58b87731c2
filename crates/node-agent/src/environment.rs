//! A container's variables, and the `$(NAME)` references to them.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Context as _, anyhow, bail, ensure};
use flyball_api::{
    ObjectKey,
    kinds::{ConfigMap, Secret, Service},
    services,
};
use flyball_node::{
    downward::DownwardApi,
    objects::{KeyValues, ObjectReader, describe},
    pod::{Container, EnvVarSource, KeyRef, LocalRef, Pod, VolumeMount},
};
use flyball_node_volumes::PodVolumes;
use flyball_runtime::ContainerSpec;
use http::uri::Authority;

use crate::context::Context;

/// References can double a text at each step. No kernel would take this much anyway.
const MAX_BYTES: usize = 8 << 20;

/// A variable's text, or why its source cannot be passed on. That matters only if no later source replaces it.
type Value = Result<String, String>;

struct Environment {
    variables: BTreeMap<String, Value>,
    bytes_left: usize,
}

/// Fills in what [`Pod::container_spec`] leaves out: the variables, the expanded command, and the mounts.
pub async fn resolve(
    context: &Context,
    volumes: &PodVolumes,
    pod: &Pod,
    container: &Container,
    spec: ContainerSpec,
) -> anyhow::Result<ContainerSpec> {
    let sources =
        VariableSources { context, objects: volumes.objects(), downward_api: volumes.downward_api(pod) };
    let mut environment = sources.environment(pod, container).await?;
    let mut expand =
        |words: &[String]| words.iter().map(|word| environment.expand(word)).collect::<anyhow::Result<_>>();
    let (command, args) = (expand(&spec.command)?, expand(&spec.args)?);
    let sub_path = |mount: &VolumeMount| Ok(environment.expand_path(&mount.sub_path_expr)? + &mount.sub_path);
    let sub_paths = container.volume_mounts.iter().map(sub_path).collect::<anyhow::Result<Vec<_>>>()?;
    let (mounts, devices) = (volumes.mounts(pod, container, &sub_paths).await?, volumes.devices(container)?);
    Ok(ContainerSpec { command, args, mounts, devices, environment: environment.into_pairs()?, ..spec })
}

struct VariableSources<'a> {
    context: &'a Context,
    objects: &'a ObjectReader,
    downward_api: DownwardApi<'a>,
}

impl VariableSources<'_> {
    /// Later sources win: the node's, the Services', `envFrom`, then `env`.
    async fn environment(&self, pod: &Pod, container: &Container) -> anyhow::Result<Environment> {
        let mut environment = Environment::new([
            ("HOSTNAME", pod.hostname().into()),
            ("POD_IP", self.downward_api.address.to_string()),
        ]);
        if self.context.runtime.machine().isolates {
            // The runtime sets it, to the name that the sandbox really has.
            environment.variables.remove("HOSTNAME");
        }
        self.add_services(pod, &mut environment);
        for set in &container.env_from {
            if let Some(named) = &set.config_map_ref {
                self.add_all::<ConfigMap>(pod, named, &set.prefix, &mut environment).await?;
            }
            if let Some(named) = &set.secret_ref {
                self.add_all::<Secret>(pod, named, &set.prefix, &mut environment).await?;
            }
        }
        for variable in &container.env {
            let value = match &variable.value_from {
                Some(source) => self.value(pod, container, source).await?,
                None => Some(text(environment.expand(&variable.value)?.as_bytes(), || "its value".into())),
            };
            if let Some(value) = value {
                environment.set(variable.name.to_string(), value)?;
            }
        }
        Ok(environment)
    }

    fn add_services(&self, pod: &Pod, environment: &mut Environment) {
        let (known, namespace) = (self.context.services.lock(), &pod.metadata.namespace);
        let neighbours = known.range(ObjectKey::new(namespace.clone(), "")..).map(|(_, service)| service);
        let is_linked = pod.spec.enable_service_links != Some(false);
        let linked = neighbours.take_while(|service| is_linked && service.metadata.namespace == *namespace);
        for service in known.get(&services::api_server()).into_iter().chain(linked) {
            environment.extend(service_variables(service));
        }
        environment.extend(self.context.api_server.iter().flat_map(api_server_variables));
    }

    async fn add_all<K: KeyValues>(
        &self,
        pod: &Pod,
        named: &LocalRef,
        prefix: &str,
        to: &mut Environment,
    ) -> anyhow::Result<()> {
        let source = pod.metadata.key().sibling(named.name.clone());
        let object = self.objects.find::<K>(source.clone(), named.optional).await?;
        let mut entries = object.iter().flat_map(|object| object.variables());
        entries.try_for_each(|(key, value)| {
            to.set(format!("{prefix}{key}"), text_of_key::<K>(&source, key, value))
        })
    }

    async fn value(
        &self,
        pod: &Pod,
        container: &Container,
        source: &EnvVarSource,
    ) -> anyhow::Result<Option<Value>> {
        match source {
            EnvVarSource { field_ref: Some(field), .. } => {
                Ok(Some(text(self.downward_api.field(field)?.as_bytes(), || {
                    format!("{:?}", field.field_path)
                })))
            }
            EnvVarSource { resource_field_ref: Some(resource), .. } => {
                Ok(Some(Ok(self.downward_api.resource(resource, Some(container))?)))
            }
            EnvVarSource { config_map_key_ref: Some(key), .. } => self.key::<ConfigMap>(pod, key).await,
            EnvVarSource { secret_key_ref: Some(key), .. } => self.key::<Secret>(pod, key).await,
            _ => bail!("a variable has a kind of valueFrom that this node does not know"),
        }
    }

    async fn key<K: KeyValues>(
        &self,
        pod: &Pod,
        KeyRef { object, key }: &KeyRef,
    ) -> anyhow::Result<Option<Value>> {
        let source = pod.metadata.key().sibling(object.name.clone());
        let found = self.objects.find::<K>(source.clone(), object.optional).await?;
        match found.as_ref().and_then(|found| found.value(key)) {
            None if !object.optional => bail!("{} has no key {key:?}", describe::<K>(&source)),
            value => Ok(value.map(|value| text_of_key::<K>(&source, key, value))),
        }
    }
}

impl Environment {
    fn new<const N: usize>(variables: [(&str, String); N]) -> Self {
        Self {
            variables: variables.map(|(name, value)| (name.into(), Ok(value))).into(),
            bytes_left: MAX_BYTES,
        }
    }

    fn extend(&mut self, variables: impl IntoIterator<Item = (String, String)>) {
        self.variables.extend(variables.into_iter().map(|(name, value)| (name, Ok(value))));
    }

    fn set(&mut self, name: String, value: Value) -> anyhow::Result<()> {
        charge(&mut self.bytes_left, name.len() + value.as_ref().map_or_else(String::len, String::len))?;
        self.variables.insert(name, value);
        Ok(())
    }

    /// `$$` stands for `$`, and a reference to no variable stays as it is.
    fn expand(&mut self, text: &str) -> anyhow::Result<String> {
        self.substitute(text, false)
    }

    /// Every reference needs a value, or the path would name more of a volume than was meant.
    fn expand_path(&mut self, text: &str) -> anyhow::Result<String> {
        self.substitute(text, true)
    }

    fn substitute(&mut self, text: &str, needs_values: bool) -> anyhow::Result<String> {
        let (mut expanded, mut rest) = (String::new(), text);
        // Keeps a text of many unclosed references from being searched once for each.
        let tail = text.rfind(')').map_or(text.len(), |last| text.len() - last - 1);
        while let Some((before, after)) = rest.split_once('$') {
            expanded.push_str(before);
            let reference = after
                .strip_prefix('(')
                .filter(|_| after.len() > tail)
                .and_then(|inner| inner.split_once(')'));
            let (piece, remainder) = match reference {
                Some((name, remainder)) => {
                    let verbatim = &rest[before.len()..rest.len() - remainder.len()];
                    let value = self.variables.get(name).map(Result::as_deref).transpose();
                    let value = value.map_err(|why| unusable(name, why))?;
                    let is_missing = value.is_none_or(str::is_empty);
                    ensure!(!(needs_values && is_missing), "missing value for {name} in {text:?}");
                    (value.unwrap_or(verbatim), remainder)
                }
                None => ("$", after.strip_prefix('$').unwrap_or(after)),
            };
            charge(&mut self.bytes_left, piece.len())?;
            expanded.push_str(piece);
            rest = remainder;
        }
        Ok(expanded + rest)
    }

    fn into_pairs(self) -> anyhow::Result<Vec<(String, String)>> {
        let pair = |(name, value): (String, Value)| match value {
            Ok(value) => Ok((name, value)),
            Err(why) => Err(unusable(&name, &why)),
        };
        self.variables.into_iter().map(pair).collect()
    }
}

/// CRI carries a variable as UTF-8, and the kernel ends it at a NUL. The refusal never quotes the bytes.
fn text(bytes: &[u8], source: impl FnOnce() -> String) -> Value {
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.into()),
        Ok(_) => Err(format!("{} holds a NUL byte", source())),
        Err(_) => Err(format!("{} is not UTF-8", source())),
    }
}

fn text_of_key<K: KeyValues>(source: &ObjectKey, key: &str, bytes: &[u8]) -> Value {
    text(bytes, || format!("the key {key:?} of {}", describe::<K>(source)))
}

fn unusable(name: &str, why: &str) -> anyhow::Error {
    anyhow!("cannot set the variable {name}: {why}. Mount it as a file, or encode it as text")
}

/// As under the kubelet, a probe's command sees only what `env` spells out, so a `valueFrom` is empty there.
pub fn expand_probe(container: &Container, command: &[String]) -> anyhow::Result<Vec<String>> {
    let mut environment = Environment::new([]);
    container.env.iter().try_for_each(|it| environment.set(it.name.to_string(), Ok(it.value.clone())))?;
    command.iter().map(|word| environment.expand(word)).collect()
}

fn charge(bytes_left: &mut usize, bytes: usize) -> anyhow::Result<()> {
    let left = bytes_left.checked_sub(bytes);
    *bytes_left =
        left.with_context(|| format!("the variables and arguments take more than {} MiB", MAX_BYTES >> 20))?;
    Ok(())
}

fn service_variables(service: &Service) -> Vec<(String, String)> {
    let Some(address) = services::cluster_ip(service) else { return Vec::new() };
    let variable_name = |name: &str| name.to_uppercase().replace('-', "_");
    let mut variables = vec![("SERVICE_HOST".to_owned(), address.to_string())];
    for (index, port) in services::ports(service).enumerate() {
        let protocol = format!("{:?}", port.protocol).to_lowercase();
        let url = format!("{protocol}://{}", SocketAddr::new(address, port.number));
        if index == 0 {
            variables
                .extend([("SERVICE_PORT".into(), port.number.to_string()), ("PORT".into(), url.clone())]);
        }
        if !port.name.is_empty() {
            variables.push((format!("SERVICE_PORT_{}", port.name), port.number.to_string()));
        }
        let link = format!("PORT_{}_{protocol}", port.number);
        let parts = [
            ("", url),
            ("_PROTO", protocol),
            ("_PORT", port.number.to_string()),
            ("_ADDR", address.to_string()),
        ];
        variables.extend(parts.map(|(suffix, value)| (format!("{link}{suffix}"), value)));
    }
    variables
        .into_iter()
        .map(|(name, value)| (variable_name(&format!("{}_{name}", service.metadata.name)), value))
        .collect()
}

/// The two that clients read.
fn api_server_variables(server: &Authority) -> [(String, String); 2] {
    [
        ("KUBERNETES_SERVICE_HOST".into(), server.host().trim_matches(['[', ']']).into()),
        ("KUBERNETES_SERVICE_PORT".into(), server.port_u16().unwrap_or(443).to_string()),
    ]
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use flyball_api::Kind;
    use itertools::Itertools;

    use super::*;

    #[test]
    fn references_expand_once() {
        let mut environment = Environment::new([("A", "1".into()), ("B", "$(A)".into())]);
        for (text, expected) in [
            ("x$(A)y$(A)", "x1y1"),
            ("$(B)", "$(A)"),
            ("$(C) $() $A ${A} $", "$(C) $() $A ${A} $"),
            ("$$(A) $$$(A) $$", "$(A) $1 $"),
            ("$(A) $(A $$", "1 $(A $"),
            ("$(é)$é", "$(é)$é"),
        ] {
            assert_eq!(environment.expand(text).unwrap(), expected);
        }
    }

    #[test]
    fn a_path_needs_a_value_for_each_reference() {
        let mut environment = Environment::new([("A", "1".into()), ("EMPTY", String::new())]);
        assert_eq!(environment.expand_path("of/$(A)").unwrap(), "of/1");
        for text in ["$(EMPTY)", "of/$(UNSET)"] {
            assert!(environment.expand_path(text).is_err(), "{text}");
        }
    }

    #[test]
    fn bytes_that_no_variable_can_hold_are_refused_unless_they_are_replaced() {
        for (bytes, flaw) in [(&b"caf\xe9"[..], "is not UTF-8"), (b"caf\0", "holds a NUL byte")] {
            let environment = || {
                let (mut environment, secret) = (Environment::new([]), ObjectKey::new("shop", "db"));
                environment.set("A".into(), text_of_key::<Secret>(&secret, "word", bytes)).unwrap();
                environment
            };
            let refusal = format!(
                "cannot set the variable A: the key \"word\" of secret \"db\" {flaw}. Mount it as a file, or \
                 encode it as text"
            );
            assert_eq!(environment().into_pairs().unwrap_err().to_string(), refusal);
            assert_eq!(environment().expand("$(A)").unwrap_err().to_string(), refusal);
            assert_eq!(environment().expand_path("$(A)").unwrap_err().to_string(), refusal);

            let mut replaced = environment();
            replaced.set("A".into(), text("café".as_bytes(), String::new)).unwrap();
            assert_eq!(replaced.into_pairs().unwrap(), [("A".into(), "café".into())]);
        }
    }

    #[test]
    fn doubling_references_are_refused() {
        let mut environment = Environment::new([("A", "x".into())]);
        let mut double =
            |_| environment.expand("$(A)$(A)").and_then(|value| environment.set("A".into(), Ok(value)));
        assert_eq!(
            (0..64).try_for_each(&mut double).unwrap_err().to_string(),
            "the variables and arguments take more than 8 MiB"
        );
    }

    #[test]
    fn a_service_is_announced_as_on_kubernetes() {
        let json = r#"{"metadata": {"name": "my-db"}, "spec": {"clusterIP": "127.0.9.9", "ports": [{"name": "sql", "port": 5432}]}}"#;
        let variables = service_variables(&Service::decode(json).unwrap());
        expect![[r#"
            MY_DB_SERVICE_HOST=127.0.9.9
            MY_DB_SERVICE_PORT=5432
            MY_DB_PORT=tcp://127.0.9.9:5432
            MY_DB_SERVICE_PORT_SQL=5432
            MY_DB_PORT_5432_TCP=tcp://127.0.9.9:5432
            MY_DB_PORT_5432_TCP_PROTO=tcp
            MY_DB_PORT_5432_TCP_PORT=5432
            MY_DB_PORT_5432_TCP_ADDR=127.0.9.9"#]]
        .assert_eq(&variables.iter().map(|(name, value)| format!("{name}={value}")).join("\n"));
    }
}
