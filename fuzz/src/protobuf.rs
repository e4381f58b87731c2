//! Protobuf request bodies. The input is a byte that picks the kind, then that kind's message.

use flyball_api::document::MAX_DEPTH;
use flyball_schema::protobuf::decode;

use super::{document::depth, kind::BUILTIN};

pub fn check(input: &[u8]) {
    // The envelope has a reader of its own.
    drop(decode(&[b"k8s\0", input].concat()));

    let Some((&choice, message)) = input.split_first() else { return };
    let kind = &BUILTIN[usize::from(choice) % BUILTIN.len()];
    let resource = &kind.definition.resource;
    let type_meta = [field(1, resource.api_version.as_bytes()), field(2, resource.kind.as_bytes())].concat();
    let body = [b"k8s\0".to_vec(), field(1, &type_meta), field(2, message)].concat();
    if let Ok(object) = decode(&body) {
        assert!(depth(&object) <= MAX_DEPTH);
        if let Ok(unknown) = kind.schema.conform(&mut object.clone()) {
            assert!(unknown.is_empty(), "the decoder made up {unknown:?}");
        }
    }
}

fn field(number: u8, payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encoding::encode_varint(payload.len() as u64, &mut bytes);
    [&bytes, payload].concat()
}
