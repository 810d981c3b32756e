from model import *  # noqa: F403
from model import BUILT_IN as BUILT_IN
from model import attention_class as attention_class
from model import skeleton as skeleton
