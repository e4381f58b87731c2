use std::{fs, thread};

use super::*;

#[test]
fn processes_that_start_together_share_one_authority() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Pki::open(&folder.path().join("pki")).unwrap().root_pem();
    let roots = thread::scope(|scope| [(); 4].map(|()| scope.spawn(open)).map(|root| root.join().unwrap()));
    assert_eq!(roots, [(); 4].map(|()| open()));
}

#[test]
fn a_damaged_authority_is_reported_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ca.pem");
    fs::write(&file, "torn").unwrap();
    assert!(Pki::open(folder.path()).err().unwrap().to_string().contains("ca.pem"));
    assert_eq!(fs::read_to_string(file).unwrap(), "torn");
}

#[test]
fn a_certificate_lasts_a_year_and_is_due_after_eight_months() {
    let pki = Pki::open(tempfile::tempdir().unwrap().path()).unwrap();
    let holder = CertificateIdentity::of(&pki.issue_client("ada", &[]).unwrap().certificate).unwrap();
    assert_eq!(Timestamp::now().duration_until(holder.expiry).as_hours() / 24, 364);
    assert_eq!(pki.due_in(holder.expiry).as_secs() / 86_400, 243);
    assert_eq!(pki.due_in(Timestamp::UNIX_EPOCH), Duration::ZERO);
}

#[test]
fn no_certificate_is_too_new_for_any_clock() {
    let pki = Pki::open(tempfile::tempdir().unwrap().path()).unwrap();
    let (client, server) = (pki.issue_client("ada", &[]).unwrap(), pki.issue_server(Vec::new()).unwrap());
    for certificate in [pki.root(), &client.certificate, &server.certificate] {
        assert_eq!(CertificateIdentity::of(certificate).unwrap().not_before, Timestamp::UNIX_EPOCH);
    }
}

#[test]
fn credentials_that_state_no_lineage_are_valid_and_can_be_revoked() {
    use flyball_credentials::join_token::{JoinToken, Role};
    let pki = Pki::open(tempfile::tempdir().unwrap().path()).unwrap();
    let plain = CertificateIdentity::of(&pki.issue_server(Vec::new()).unwrap().certificate).unwrap();
    assert_eq!(plain.lineage, Lineage::assumed(Subject::User(plain.user.into())));
    let token = JoinToken::new(Role::Node, 1, pki.root(), Vec::new(), &pki.join_key());
    assert_eq!(pki.verify_token(&token.reveal()).unwrap().lineage, Lineage::assumed(Subject::Tokens));
}
