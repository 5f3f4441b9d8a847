//! Which names of variables, keys and flags are those of credentials.

use super::scan::Context;

/// A word that ends in one of these names a credential.
const CERTAIN: &str = "password passwd passphrase secret credential credentials authorization \
                       cookie apikey accesskey secretkey apitoken accesstoken authtoken hftoken";
/// So does `key` or `token` after one of these.
const ISSUERS: &str = "access account api app auth aws bearer bot client encryption gh github \
                       gitlab hf hub huggingface license master openai private refresh session \
                       signing slack wandb";
/// These may, depending on the value.
const POSSIBLE: &str = "token key auth pass pat pw pwd sig signature";
/// After one of these they are the terms of a model or a table.
const MODEL_TERMS: &str = "audio backward bos cache class cls dict end eos first forward group \
                           image initializer input label lang last mask metric monitor next \
                           output pad per placeholder query sep sort sos special start stop tag \
                           target text two unk video";
/// A name that ends in one of these says something about a credential, and holds none.
const ABOUT: &str = "count dim dir env field file header id ids idx index len length limit method \
                     mode name names path prefix size stdin type url var";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Name {
    /// Whatever it is given is a credential.
    Certain,
    /// It ends in `token`, which language models use too.
    Token,
    /// It ends in `key`, or in a word as ambiguous.
    Possible,
}

impl Name {
    pub fn of(name: &str) -> Option<Self> {
        let words = words(name);
        let is_in = |list: &str, word: &str| list.split(' ').any(|each| each == word);
        let (last, earlier) = words.split_last()?;
        if is_in(ABOUT, last) || name.starts_with("--no-") || name.starts_with("--no_") {
            return None;
        }
        let is_issued =
            |pair: &[String]| is_in(ISSUERS, &pair[0]) && is_in("key keys token tokens", &pair[1]);
        if words.iter().any(|word| CERTAIN.split(' ').any(|ending| word.ends_with(ending)))
            || words.windows(2).any(is_issued)
        {
            return Some(Self::Certain);
        }
        let is_a_model_term = earlier.last().is_some_and(|word| is_in(MODEL_TERMS, word));
        (is_in(POSSIBLE, last) && !is_a_model_term).then_some(if last == "token" {
            Self::Token
        } else {
            Self::Possible
        })
    }

    /// Whether `value`, given under such a name, is to be masked.
    pub fn hides(self, value: &str, context: Context) -> bool {
        let is_a_special_token = value.starts_with(['<', '[']) || value.starts_with("##");
        let is_a_switch = ["true", "false", "none"].iter().any(|it| value.eq_ignore_ascii_case(it));
        let is_a_small_number = value.len() < 6 && value.parse::<f64>().is_ok();
        let is_one_long_word = value.len() >= 8 && !value.contains(char::is_whitespace);
        match (self, context) {
            _ if value.is_empty() || is_a_switch => false,
            (Self::Certain, _) => true,
            _ if is_a_special_token || is_a_small_number => false,
            // `PWD` is a folder as well as a password.
            (Self::Possible, _) if value.starts_with('/') && is_plain(value) => false,
            (_, Context::Command) => true,
            (Self::Token, Context::Source) => is_one_long_word,
            (Self::Possible, Context::Source) => is_one_long_word && !is_plain(value),
        }
    }
}

/// Whether it reads as a name or a path: lower-case words, with a small number here and there.
pub(super) fn is_plain(value: &str) -> bool {
    let is_a_word = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        digits <= 3
            && word.len() <= 16
            && word.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9'))
    };
    value.split(['_', '.', '/', '-']).all(is_a_word)
}

/// The words of a name in any style, in lower case and without their numbers.
fn words(name: &str) -> Vec<String> {
    let (mut words, mut previous) = (Vec::<String>::new(), ' ');
    for character in name.chars() {
        if character.is_ascii_alphabetic() {
            let is_a_hump = previous.is_ascii_lowercase() && character.is_ascii_uppercase();
            match words.last_mut().filter(|_| previous.is_ascii_alphabetic() && !is_a_hump) {
                Some(word) => word.push(character.to_ascii_lowercase()),
                None => words.push(character.to_ascii_lowercase().into()),
            }
        }
        previous = character;
    }
    words
}
