//! One text in terms of another. Of each line, only what lies between the beginning and the end that it
//! shares with the other's line is kept.
//!
//! ```text
//! HEAD TAIL middle        for each line: the lengths of the two shared parts, and the rest
//! ```

use std::iter;

/// Appends what turns `before` into `after`.
pub fn write(before: &[u8], after: &[u8], out: &mut Vec<u8>) {
    for (old, new) in lines(before).chain(iter::repeat(&b""[..])).zip(lines(after)) {
        let head = old.iter().zip(new).take_while(|(a, b)| a == b).count();
        let tail = old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(|(a, b)| a == b).count();
        out.extend_from_slice(format!("{head} {tail} ").as_bytes());
        out.extend_from_slice(&new[head..new.len() - tail]);
        out.push(b'\n');
    }
}

/// Nothing, if `delta` is damaged.
pub fn apply(before: &[u8], delta: &[u8]) -> Option<Vec<u8>> {
    let mut after = Vec::new();
    for (old, edit) in lines(before).chain(iter::repeat(&b""[..])).zip(lines(delta.strip_suffix(b"\n")?)) {
        let mut parts = edit.splitn(3, |&byte| byte == b' ');
        let mut length = || str::from_utf8(parts.next()?).ok()?.parse::<usize>().ok();
        let (head, tail) = (length()?, length()?);
        for piece in [old.get(..head)?, parts.next()?, &old[old.len().checked_sub(tail)?..], &b"\n"[..]] {
            after.extend_from_slice(piece);
        }
    }
    after.pop();
    Some(after)
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n')
}
