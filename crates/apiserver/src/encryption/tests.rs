use std::{fs, path::PathBuf};

use flyball_store::MemoryStore;
use tempfile::TempDir;

use super::*;

const SECRET: &str = "objects/secrets/default/a";
const PLAIN: &str = "swordfish";

struct Site {
    store: Arc<MemoryStore>,
    key_file: PathBuf,
    _folder: TempDir,
}

impl Site {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { store: Arc::default(), key_file: folder.path().join("key"), _folder: folder }
    }

    async fn with_a_secret() -> Self {
        let site = Self::new();
        site.open().await.unwrap().commit(Transaction::new().put(SECRET, PLAIN)).await.unwrap();
        site
    }

    async fn open(&self) -> Result<Encrypted, String> {
        let store =
            Encrypted::open(self.store.clone(), &self.key_file).await.map_err(|error| error.to_string())?;
        store.subscribe().await.map(|_| store).map_err(|error| error.to_string())
    }

    async fn refusal(&self) -> String {
        self.open().await.err().unwrap()
    }
}

async fn value(store: &dyn Store, key: &str) -> Bytes {
    let entries = store.subscribe().await.unwrap().0.entries;
    entries.into_iter().find(|entry| &*entry.key == key).unwrap().value
}

fn shows(value: &[u8]) -> bool {
    value.windows(PLAIN.len()).any(|bytes| bytes == PLAIN.as_bytes())
}

#[tokio::test]
async fn secrets_are_encrypted_below_and_plain_above_for_every_server() {
    let site = Site::new();
    let (one, two) = (site.open().await.unwrap(), site.open().await.unwrap());
    let (_, mut feed) = two.subscribe().await.unwrap();
    let writes = Transaction::new().put("objects/configmaps/default/a", PLAIN).put(SECRET, PLAIN);
    one.commit(writes.clone()).await.unwrap();
    assert_eq!(feed.next().await.unwrap().unwrap().writes, writes.writes);
    assert_eq!(value(&two, SECRET).await, PLAIN);
    assert!(!shows(&value(&*site.store, SECRET).await));
    assert!(shows(&value(&*site.store, "objects/configmaps/default/a").await));
    two.commit(Transaction::new().require(SECRET, Expected::Value(PLAIN.into()))).await.unwrap();
}

#[tokio::test]
async fn a_missing_wrong_or_damaged_key_is_refused_even_before_there_are_secrets() {
    for site in [Site::new(), Site::with_a_secret().await] {
        site.open().await.unwrap();
        let before = site.store.subscribe().await.unwrap().0;
        fs::remove_file(&site.key_file).unwrap();
        assert!(site.refusal().await.contains("is missing"));
        assert!(!site.key_file.exists());
        let other = Keyring::generate().unwrap();
        for (text, cause) in [(&*other, "does not hold"), ("", "holds no key"), ("\nc2hvcnQ=", "line 2")] {
            fs::write(&site.key_file, text).unwrap();
            assert!(site.refusal().await.contains(cause), "{cause}");
        }
        assert_eq!(site.store.subscribe().await.unwrap().0, before);
    }
}

#[tokio::test]
async fn an_old_key_can_go_once_a_server_has_started_with_a_new_one_first() {
    let site = Site::with_a_secret().await;
    let (old, new) = (fs::read_to_string(&site.key_file).unwrap(), Keyring::generate().unwrap());
    for text in [format!("{old}{new}"), format!("{new}{old}"), new] {
        fs::write(&site.key_file, text).unwrap();
        assert_eq!(value(&site.open().await.unwrap(), SECRET).await, PLAIN);
    }
    fs::write(&site.key_file, old).unwrap();
    assert!(site.refusal().await.contains("does not hold"));
}

#[tokio::test]
async fn a_secrets_history_is_encrypted_and_follows_a_new_key() {
    let site = Site::new();
    let name = flyball_api::ObjectKey::new("default", "a");
    let record = crate::layout::record(&crate::registry::SECRETS, &name, crate::ChangeId(7));
    site.open().await.unwrap().commit(Transaction::new().put(record.clone(), PLAIN)).await.unwrap();
    let (old, new) = (fs::read_to_string(&site.key_file).unwrap(), Keyring::generate().unwrap());
    for text in [old.clone(), format!("{new}{old}"), new] {
        fs::write(&site.key_file, text).unwrap();
        assert_eq!(value(&site.open().await.unwrap(), &record).await, PLAIN);
        assert!(!shows(&value(&*site.store, &record).await));
    }
}

#[tokio::test]
async fn a_value_that_was_moved_altered_cut_or_put_in_plain_is_refused() {
    for tamper in 0..4 {
        let site = Site::with_a_secret().await;
        let stored = value(&*site.store, SECRET).await;
        let (key, forged) = match tamper {
            0 => ("objects/secrets/other/a", stored),
            1 => (SECRET, [&stored[..], b"!"].concat().into()),
            2 => (SECRET, stored.slice(..20)),
            _ => (SECRET, PLAIN.into()),
        };
        site.store.commit(Transaction::new().put(key, forged)).await.unwrap();
        assert!(site.refusal().await.contains("altered or damaged"), "{tamper}");
    }
}
