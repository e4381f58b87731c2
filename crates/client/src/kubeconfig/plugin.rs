//! A user's `exec` entry: a program that prints credentials, perhaps after it has had the person sign in.

use std::{
    io::{self, IsTerminal},
    path::Path,
    process::{Command, Stdio},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::json;

use super::{Kubeconfig, KubeconfigError};

const API_VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plugin {
    api_version: String,
    command: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    install_hint: Option<String>,
    interactive_mode: Option<InteractiveMode>,
    #[serde(default)]
    provide_cluster_info: bool,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: String,
}

/// Whether the program is given the terminal's input.
#[derive(Clone, Copy, Deserialize, PartialEq)]
enum InteractiveMode {
    Never,
    IfAvailable,
    Always,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredential {
    api_version: String,
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

impl Plugin {
    /// Returns `config`, which is from `file`, with the credentials that the program prints.
    pub fn run(self, config: Kubeconfig, file: &Path) -> Result<Kubeconfig, KubeconfigError> {
        let failed = |why: String| KubeconfigError::Plugin(self.command.clone(), why);
        if !API_VERSIONS.contains(&self.api_version.as_str()) {
            return Err(failed(format!("its apiVersion is not {}", API_VERSIONS.join(" or "))));
        }
        let is_interactive =
            self.interactive_mode != Some(InteractiveMode::Never) && io::stdin().is_terminal();
        if self.interactive_mode == Some(InteractiveMode::Always) && !is_interactive {
            return Err(failed("it needs a terminal".into()));
        }
        let output = self.command(&config, file, is_interactive).output().map_err(|error| {
            let hint = self.install_hint.iter().filter(|_| error.kind() == io::ErrorKind::NotFound);
            failed(hint.fold(error.to_string(), |text, hint| format!("{text}; {hint}")))
        })?;
        if !output.status.success() {
            return Err(failed(format!("it ended with {}", output.status)));
        }
        // The parser's message could quote a secret.
        let printed = serde_json::from_slice::<ExecCredential>(&output.stdout).ok();
        let printed = printed.filter(|printed| printed.api_version == self.api_version);
        let status = printed
            .ok_or_else(|| failed(format!("it printed no ExecCredential of {}", self.api_version)))?
            .status;
        let stated = |text: Option<String>| text.filter(|text| !text.is_empty());
        let [certificate, key] = [status.client_certificate_data, status.client_key_data]
            .map(|it| stated(it).map(String::into_bytes));
        match (stated(status.token), certificate.zip(key)) {
            (None, None) => Err(failed("it printed neither a token nor a certificate with its key".into())),
            // Reading the file again would lose them.
            (token, identity) => Ok(Kubeconfig { token, identity, origin: None, ..config }),
        }
    }

    fn command(&self, config: &Kubeconfig, file: &Path, is_interactive: bool) -> Command {
        let mut request = json!({"apiVersion": self.api_version, "kind": "ExecCredential", "spec": {"interactive": is_interactive}});
        if self.provide_cluster_info {
            let authority = BASE64_STANDARD.encode(&config.authority);
            request["spec"]["cluster"] =
                json!({"server": config.server, "certificate-authority-data": authority});
        }
        // A bare name is looked for on PATH, and any other beside the kubeconfig.
        let folder = if self.command.contains('/') { &file.with_file_name("") } else { Path::new("") };
        let mut command = Command::new(folder.join(&self.command));
        command
            .args(self.args.iter().flatten())
            .envs(self.env.iter().flatten().map(|it| (&it.name, &it.value)));
        command.env("KUBERNETES_EXEC_INFO", request.to_string()).stderr(Stdio::inherit());
        command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() });
        command
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use serde_json::Value;

    use super::*;

    /// The token, or the error, of a user whose plugin runs `script`.
    fn sign_in(script: &str, change: impl FnOnce(&mut Value)) -> String {
        let mut user = json!({"exec": {
            "apiVersion": API_VERSIONS[0], "command": "./shell", "args": ["-c", script], "interactiveMode": "Never",
            "env": [{"name": "BEGIN", "value": format!(r#"{{"apiVersion": "{}", "status": "#, API_VERSIONS[0])}],
        }});
        change(&mut user);
        let config = json!({
            "current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": "https://api", "certificate-authority-data": ""}}],
            "users": [{"name": "a", "user": user}],
        });
        let folder = tempfile::tempdir().unwrap();
        symlink("/bin/sh", folder.path().join("shell")).unwrap();
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let loaded = Kubeconfig::load_and_sign_in(&folder.path().join("config"));
        loaded.map_or_else(|error| error.to_string(), |config| config.token.unwrap_or_default())
    }

    #[test]
    fn a_plugin_is_told_about_the_cluster_and_gives_the_token() {
        let script =
            r#"case "$KUBERNETES_EXEC_INFO" in *https://api*) echo "$BEGIN {\"token\": \"t\"}}"; esac"#;
        assert_eq!(sign_in(script, |user| user["exec"]["provideClusterInfo"] = true.into()), "t");
        assert_eq!(sign_in("exit 1", |user| user["token"] = "stated".into()), "stated");
    }

    #[test]
    fn a_failure_is_named_and_quotes_no_output() {
        for (script, ending) in [
            ("exit 3", "it ended with exit status: 3"),
            ("echo secret", "it printed no ExecCredential of client.authentication.k8s.io/v1"),
            (r#"echo "$BEGIN {\"clientKeyData\": \"secret\"}}""#, "nor a certificate with its key"),
        ] {
            let error = sign_in(script, |_| {});
            assert!(error.ends_with(ending) && !error.contains("secret"), "{error}");
        }
        let absent = json!({"apiVersion": API_VERSIONS[1], "command": "./absent", "args": null, "installHint": "get it"});
        assert!(sign_in("", |user| user["exec"] = absent).ends_with("; get it"));
    }
}
