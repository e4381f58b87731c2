//! Images made of the machine's static busybox, written straight into the storage of `docker-registry`.

use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::Run;

/// On each node's loopback, where containerd accepts plain HTTP.
pub const REGISTRY: &str = "127.0.0.1:5000";
/// The same images, behind a password.
pub const PRIVATE_REGISTRY: &str = "127.0.0.1:5001";
pub const REGISTRY_USER: &str = "alice";
pub const REGISTRY_PASSWORD: &str = "sesame";
const PASSWORD_BCRYPT: &str = "$2b$04$flyballflyballflyballeApyghKq70IhU0LOZEPfUgBSpeSVD.qC";

/// Runs `sh`, and has every applet in `/bin`.
pub const BUSYBOX: &str = "127.0.0.1:5000/busybox:1";
pub const PRIVATE_BUSYBOX: &str = "127.0.0.1:5001/busybox:1";
pub const PAUSE: &str = "127.0.0.1:5000/pause:1";

/// The names of their configuration files.
pub(super) const REGISTRIES: [&str; 2] = ["registry", "private-registry"];
const LAYER: &str = "layer.tar";

/// Makes the standard images, and the registries' configuration.
pub fn prepare(dir: &Path) {
    fs::write(dir.join("htpasswd"), format!("{REGISTRY_USER}:{PASSWORD_BCRYPT}\n")).unwrap();
    let password = json!({"htpasswd": {"realm": "tests", "path": "htpasswd"}});
    for (name, (address, auth)) in
        REGISTRIES.iter().zip([(REGISTRY, None), (PRIVATE_REGISTRY, Some(password))])
    {
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": dir.join("images")}},
            "http": {"addr": address, "secret": "none"},
        });
        if let Some(auth) = auth {
            config["auth"] = auth;
        }
        fs::write(dir.join(format!("{name}.json")), config.to_string()).unwrap();
    }
    make_layer(dir);
    publish(dir, "busybox:1", json!({}));
    publish(dir, "pause:1", json!({"Cmd": ["sleep", "2147483647"]}));
}

fn make_layer(dir: &Path) {
    let root = dir.join("layer");
    for (folder, mode) in [("", 0o755), ("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)] {
        fs::create_dir(root.join(folder)).unwrap();
        fs::set_permissions(root.join(folder), PermissionsExt::from_mode(mode)).unwrap();
    }
    fs::copy("/bin/busybox", root.join("bin/busybox")).expect("busybox-static is installed");
    for applet in Command::new("/bin/busybox").arg("--list").succeeds().lines().filter(|&it| it != "busybox")
    {
        symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    Command::new("tar").current_dir(root).arg("-cf").arg(dir.join(LAYER)).arg(".").succeeds();
}

pub(super) fn publish(dir: &Path, image: &str, extra: Value) {
    let (name, tag) = image.split_once(':').expect("the image has a tag");
    let store = dir.join("images/docker/registry/v2");
    let repository = Repository { blobs: store.join("blobs"), links: store.join("repositories").join(name) };

    let layer = repository.add("_layers", "layer.v1.tar", &fs::read(dir.join(LAYER)).unwrap());
    // The label gives each image an id of its own.
    let mut config = json!({"Env": ["PATH=/bin"], "Cmd": ["sh"], "Labels": {"image": image}});
    for (field, value) in extra.as_object().expect("the configuration is an object") {
        config[field] = value.clone();
    }
    let config = json!({
        "architecture": env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64"),
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": repository.add("_layers", "config.v1+json", config.to_string().as_bytes()),
        "layers": [layer],
    });
    let manifest =
        repository.add("_manifests/revisions", "manifest.v1+json", manifest.to_string().as_bytes());
    let tagged = repository.links.join(format!("_manifests/tags/{tag}/current/link"));
    write(&tagged, manifest["digest"].as_str().unwrap().as_bytes());
}

struct Repository {
    blobs: PathBuf,
    links: PathBuf,
}

impl Repository {
    /// Returns the blob's OCI descriptor.
    fn add(&self, section: &str, media_type: &str, blob: &[u8]) -> Value {
        let hash: String = digest(&SHA256, blob).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let digest = format!("sha256:{hash}");
        write(&self.blobs.join(format!("sha256/{}/{hash}/data", &hash[..2])), blob);
        write(&self.links.join(format!("{section}/sha256/{hash}/link")), digest.as_bytes());
        let media_type = format!("application/vnd.oci.image.{media_type}");
        json!({"mediaType": media_type, "digest": digest, "size": blob.len()})
    }
}

/// Atomically, since a registry may be reading the file.
fn write(file: &Path, bytes: &[u8]) {
    let temporary = file.with_extension("temporary");
    fs::create_dir_all(file.with_file_name("")).unwrap();
    fs::write(&temporary, bytes).unwrap();
    fs::rename(temporary, file).unwrap();
}
