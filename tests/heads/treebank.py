"""A few model-labelled sentences."""


def conllu(*sentences):
    """CoNLL-U from sentences of comma-separated "ID FORM HEAD DEPREL [MISC]"."""
    lines = []
    for sentence in sentences:
        lines.append("# a comment")
        for word in sentence.split(", "):
            index, form, head, relation, misc = [*word.split(), "_", "_", "_"][:5]
            lines.append("\t".join([index, form, *"____", head, relation, "_", misc]))
        lines.append("")
    return "\n".join(lines) + "\n"


NEAR = "1 Now 3 advmod, 2 cats 3 nsubj, 3 eat 0 root, 4 fish 3 obj"
FAR = "1 Now 4 advmod, 2 cats 4 nsubj, 3 often 4 advmod, 4 eat 0 root, 5 fish 4 obj"
