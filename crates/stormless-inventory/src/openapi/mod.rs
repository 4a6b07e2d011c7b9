//! Reads the operations of an OpenAPI document.
