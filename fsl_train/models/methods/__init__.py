"""The registry of few-shot methods."""

from fsl_train.models.methods.base import Method
from fsl_train.models.registry import Registry

METHODS: Registry[type[Method]] = Registry(
    {
        "protonet": "fsl_train.models.methods.protonet:ProtoNet",
        "proxynet": "fsl_train.models.methods.proxynet:ProxyNet",
        "matchingnet": "fsl_train.models.methods.matchingnet:MatchingNet",
        "relationnet": "fsl_train.models.methods.relationnet:RelationNet",
        "baseline++": "fsl_train.models.methods.baseline:BaselinePlusPlus",
        "dn4": "fsl_train.models.methods.dn4:DN4",
        "ctm": "fsl_train.models.methods.ctm:CTM",
        "frn": "fsl_train.models.methods.frn:FRN",
        "simpleshot": "fsl_train.models.methods.simpleshot:SimpleShot",
    }
)
