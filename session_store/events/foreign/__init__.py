"""The one reading of what ADK's SDKs and Google's services write, for `import`, `validate` and `upgrade`.

`forms.in_python_form` rewrites what Python's ADK spells in another way, and `documents.to_document` makes a document
of that. Only `documents` imports ADK, so that `validate` works without it. docs/other-sdks.md lists the forms.
"""
