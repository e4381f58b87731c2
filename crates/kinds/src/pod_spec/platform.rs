//! What only Linux or only Windows understands.

use flyball_api::names::{self, FormatResult};

use super::all_containers;
use crate::{Field, formats::require};

const MAX_CREDENTIAL_SPEC_BYTES: usize = 64 * 1024;
const LINUX_SPEC: [&str; 5] = ["hostUsers", "hostPID", "hostIPC", "shareProcessNamespace", "resources"];
const LINUX_CONTEXT: [&str; 5] =
    ["appArmorProfile", "seLinuxOptions", "seccompProfile", "runAsUser", "runAsGroup"];
const LINUX_POD_CONTEXT: [&str; 6] = [
    "fsGroup",
    "fsGroupChangePolicy",
    "sysctls",
    "supplementalGroups",
    "supplementalGroupsPolicy",
    "seLinuxChangePolicy",
];
const LINUX_CONTAINER_CONTEXT: [&str; 5] =
    ["capabilities", "readOnlyRootFilesystem", "privileged", "allowPrivilegeEscalation", "procMount"];

pub fn validate(spec: Field) {
    for options in windows_options(spec) {
        options.get("gmsaCredentialSpecName").format(names::dns_subdomain);
        if let Some(credentials) = options.get("gmsaCredentialSpec").present() {
            credentials.required().max_bytes(MAX_CREDENTIAL_SPEC_BYTES);
        }
        options.get("runAsUserName").format(windows_user);
    }
    validate_host_process(spec);

    let Some(os) = spec.get("os").present() else { return };
    match os.get("name").required().one_of(&["linux", "windows"]).str() {
        "linux" => windows_options(spec).for_each(|options| options.forbid("cannot be set for a linux pod")),
        "windows" => forbid_linux_fields(spec),
        _ => {}
    }
}

pub fn windows_options(spec: Field<'_>) -> impl Iterator<Item = Field<'_>> {
    let holders = [spec].into_iter().chain(all_containers(spec));
    holders.filter_map(|holder| holder.at("securityContext.windowsOptions").present())
}

fn forbid_linux_fields(spec: Field) {
    let forbid = |holder: Field, names: &[&str]| {
        for name in names {
            holder.get(name).forbidden("cannot be set for a windows pod");
        }
    };
    forbid(spec, &LINUX_SPEC);
    forbid(spec.get("securityContext"), &LINUX_CONTEXT);
    forbid(spec.get("securityContext"), &LINUX_POD_CONTEXT);
    for container in all_containers(spec) {
        forbid(container.get("securityContext"), &LINUX_CONTEXT);
        forbid(container.get("securityContext"), &LINUX_CONTAINER_CONTEXT);
    }
}

/// Either every container is a host process, on the host's network, or none is.
fn validate_host_process(spec: Field) {
    const PATH: &str = "securityContext.windowsOptions.hostProcess";
    let of_pod = spec.at(PATH).as_bool();
    let settings = all_containers(spec).map(|container| container.at(PATH));
    for own in settings.clone() {
        own.must(of_pod.is_none() || own.as_bool() == of_pod, "must be the same as the pod's");
    }
    let mut in_effect = settings.map(|own| own.as_bool().or(of_pod).unwrap_or_default());
    if in_effect.clone().any(|is_host_process| is_host_process) {
        if !in_effect.all(|is_host_process| is_host_process) {
            spec.get("containers").forbid("if one container is a hostProcess, all must be");
        }
        if !spec.get("hostNetwork").is_true() {
            spec.get("hostNetwork").invalid("must be true if the pod has hostProcess containers");
        }
    }
}

/// `user` or `domain\user`.
fn windows_user(name: &str) -> FormatResult {
    let (domain, user) = name.split_once('\\').map_or((None, name), |(domain, user)| (Some(domain), user));
    require(!name.contains(|c: char| c.is_ascii_control()), "must not contain control characters")?;
    require(domain.is_none_or(is_windows_domain), "the domain must be a NetBIOS or DNS name")?;
    require(user.len() <= 104, "the user must be no more than 104 characters")?;
    require(user.contains(|c| c != '.' && c != ' '), "the user must be more than periods and spaces")?;
    require(
        !user.contains(|c| r#""/\:;|=,+*?<>@[]"#.contains(c)),
        r#"the user must have none of "/\:;|=,+*?<>@[]"#,
    )
}

fn is_windows_domain(domain: &str) -> bool {
    let is_netbios = (1..=15).contains(&domain.chars().count())
        && !domain.starts_with('.')
        && !domain.contains(|c| r#"\/:*?"<>|"#.contains(c));
    is_netbios
        || domain.len() < 256
            && domain.split('.').all(|label| names::dns_label(&label.to_lowercase()).is_ok())
}
