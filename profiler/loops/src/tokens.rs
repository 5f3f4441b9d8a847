//! Finds the tokens of a source file that get a syntax colour.

use std::ops::Range;

use tree_sitter::Node;

/// A kind of token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    /// A word of the language.
    Keyword,
    /// A string.
    Text,
    /// A number, or a constant of the language.
    Constant,
    /// A comment.
    Comment,
    /// The name that a function or a class is defined with.
    Definition,
}

/// The tokens of a file, each with its bytes, in order. `path` decides the language.
pub fn tokens(path: &str, text: &str) -> Vec<(Range<usize>, Token)> {
    let (mut tokens, mut is_defining) = (Vec::new(), false);
    let mut add = |node: Node<'_>| {
        let token = token(node, is_defining);
        tokens.extend(token.map(|token| (node.byte_range(), token)));
        is_defining = ["def", "class", "fn"].contains(&node.kind());
        token.is_none()
    };
    crate::parse::walk(path, text, &mut add);
    tokens
}

fn token(node: Node<'_>, is_defining: bool) -> Option<Token> {
    Some(match node.kind() {
        "comment" | "line_comment" | "block_comment" => Token::Comment,
        "string" | "string_literal" | "raw_string_literal" | "char_literal" => Token::Text,
        "integer" | "float" | "integer_literal" | "float_literal" => Token::Constant,
        "true" | "false" | "none" => Token::Constant,
        "identifier" if is_defining => Token::Definition,
        "mutable_specifier" => Token::Keyword,
        word if !node.is_named() && word.bytes().all(|byte| byte.is_ascii_lowercase()) => {
            Token::Keyword
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::Token::*;

    #[test]
    fn words_in_strings_and_comments_are_no_keywords() {
        let words = |path, text: &'static str| -> Vec<_> {
            super::tokens(path, text).into_iter().map(|(at, token)| (&text[at], token)).collect()
        };
        let python = [("def", Keyword), ("f", Definition), ("'if'", Text), ("# for", Comment)];
        assert_eq!(words("a.py", "def f(x='if'): g(x)  # for"), python);
        let rust = [("fn", Keyword), ("f", Definition), ("let", Keyword), ("1.5", Constant)];
        assert_eq!(words("a.rs", "fn f() { let x = 1.5; }"), rust);
    }
}
