from audit import api


class After(api.Listener):
    """Acts once so many images are recorded."""

    def __init__(self, count, action):
        self.left, self.action, self.said = count, action, []

    def say(self, message):
        self.said.append(message)

    def recorded(self, sample):
        self.left -= 1
        if not self.left:
            self.action()


def interrupt():
    raise KeyboardInterrupt


class StopsTraining(api.Listener):
    """Presses Ctrl-C at a message that starts so."""

    def __init__(self, at):
        self.at = at

    def say(self, message):
        if message.startswith(self.at):
            raise KeyboardInterrupt
