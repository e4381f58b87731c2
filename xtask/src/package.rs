//! The Debian package: the programs, their units, manual pages and shell completions.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::repository;

const PROGRAMS: [&str; 5] =
    ["flyball", "flyball-apiserver", "flyball-controller-manager", "flyball-scheduler", "flyball-node-agent"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Copy)]
pub enum Compression {
    Xz,
    /// Quick, for a package that goes no further than a test.
    None,
}

/// Packs the programs of one folder into a .deb in another, and returns its path.
pub fn package(programs: &Path, out: &Path, compression: Compression) -> Result<PathBuf> {
    let sh = Shell::new()?;
    sh.change_dir(repository());
    let staging = sh.create_temp_dir()?;
    let root = staging.path();
    stage_files(&sh, programs, root)?;
    let architecture = cmd!(sh, "dpkg --print-architecture").read().context("packaging needs dpkg")?;
    stage_control(&sh, root, &architecture)?;

    let deb = sh.create_dir(out)?.join(format!("flyball_{VERSION}_{architecture}.deb"));
    let compression = match compression {
        Compression::Xz => "-Zxz",
        Compression::None => "-Znone",
    };
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    cmd!(sh, "dpkg-deb --root-owner-group {compression} --build {root} {deb}")
        .quiet()
        .ignore_stdout()
        .run()?;
    Ok(deb)
}

fn stage_files(sh: &Shell, programs: &Path, root: &Path) -> Result<()> {
    let folder = |path: &str| sh.create_dir(root.join(path));
    let share = folder("usr/share")?;
    for name in PROGRAMS {
        let (built, staged) = (programs.join(name), folder("usr/bin")?.join(name));
        cmd!(sh, "install --strip {built} {staged}").quiet().run()?;
        cmd!(sh, "{built}").env("FLYBALL_WRITE_MANUAL", &share).quiet().run()?;
    }
    let pages = share.join("man");
    cmd!(sh, "gzip --recursive --no-name --best {pages}").quiet().run()?;
    for (source, target) in [("deploy/systemd", "lib/systemd/system"), ("docs", "usr/share/doc/flyball")] {
        let target = folder(target)?;
        cmd!(sh, "cp --recursive --no-target-directory {source} {target}").quiet().run()?;
    }
    sh.copy_file("LICENSE", folder("usr/share/doc/flyball")?.join("copyright"))?;
    Ok(sh.copy_file("deploy/debian/sysusers.conf", folder("usr/lib/sysusers.d")?.join("flyball.conf"))?)
}

fn stage_control(sh: &Shell, root: &Path, architecture: &str) -> Result<()> {
    let last_word = |text: String| text.split_whitespace().last().unwrap_or_default().to_owned();
    let size = cmd!(sh, "du --summarize -k {root}").read()?;
    let control = sh
        .read_file("deploy/debian/control")?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@KIBIBYTES@", size.split('\t').next().unwrap_or_default())
        .replace("@GLIBC@", &last_word(cmd!(sh, "getconf GNU_LIBC_VERSION").read()?));
    let folder = sh.create_dir(root.join("DEBIAN"))?;
    sh.write_file(folder.join("control"), control)?;
    for script in ["postinst", "prerm", "postrm"] {
        sh.copy_file(Path::new("deploy/debian").join(script), &folder)?;
        fs::set_permissions(folder.join(script), Permissions::from_mode(0o755))?;
    }
    Ok(())
}
